"""Document parsers that are asked by an ordinary chat prompt, and so run on any family and any engine."""
