"""Readers of what parsers write. Each takes any text, also cut off or malformed, and keeps its words."""
