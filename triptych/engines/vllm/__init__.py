"""The vLLM engine: `AsyncLLM`, and two model plugins. It patches nothing."""
