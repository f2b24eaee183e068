"""Chat templates, tokens and positions, structured answers, and parsed pages as Markdown."""
