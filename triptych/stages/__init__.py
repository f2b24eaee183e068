"""Stages: the plain objects that a replica holds."""
