"""Fetching, decoding and caching media."""
