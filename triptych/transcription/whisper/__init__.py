"""Whisper: its networks, its tokens, and the rules by which it writes timed text."""
