"""Pipelines: a user's async function over the graph's models, and a user's own stages."""
