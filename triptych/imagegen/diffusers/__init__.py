"""diffusers pipelines: in stages, or whole."""
