"""Finding a model's files and reading its tensors."""
