"""Generated PDF pages with known structure, a scorer for Markdown, and runners for other parsers."""
