"""Language and vision-language models: messages and media in, text out."""
