"""Thin Ray Serve shells around the core's stages."""
