"""The `remote` engine: a model behind an OpenAI-compatible URL. It deals in text, and never sees a token id."""
