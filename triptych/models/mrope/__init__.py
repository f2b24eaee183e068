"""What the M-RoPE families share. Their tokens have positions in time, height and width."""
