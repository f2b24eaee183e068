"""The embedded engine. Start at `engine.py`."""
