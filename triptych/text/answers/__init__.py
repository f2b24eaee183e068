"""Answers that are more than text: reasoning, tool calls and JSON. They are the same on every engine."""
