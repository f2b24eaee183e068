"""The core: media, model families, engines, stages and tasks. It imports no Ray."""
