"""Documents: pages in, Markdown and boxes out. Nothing here imports torch."""
