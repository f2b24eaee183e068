"""Decoder engines: a prompt with embeddings in, token chunks out."""
