"""What a stage computes on, and how stages share it."""
