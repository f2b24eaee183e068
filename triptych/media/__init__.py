"""Fetches and decodes images, documents, video and audio."""
