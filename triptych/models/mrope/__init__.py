"""The families whose tokens have positions in time, height and width."""
