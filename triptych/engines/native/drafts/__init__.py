"""Speculative decoding. A drafter guesses tokens, and the model decides each one, so a wrong guess costs only time."""
