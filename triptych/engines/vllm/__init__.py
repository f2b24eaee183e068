"""The vLLM engine. It uses only `AsyncLLM` and the types in its signatures, and patches nothing."""
