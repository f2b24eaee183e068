"""Idefics3, SmolVLM and granite-docling."""
