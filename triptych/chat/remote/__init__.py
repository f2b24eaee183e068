"""A chat model with `engine: remote`: its kind, and what its `media` and decoder stages do."""
