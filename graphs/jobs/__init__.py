"""Captioning and parsing as Ray Data pipelines, from a dataset to a dataset."""

from graphs.jobs.api import caption, parse

__all__ = ["caption", "parse"]
