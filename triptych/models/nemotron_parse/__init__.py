"""Nemotron Parse."""
