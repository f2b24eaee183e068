"""From pages to one document: its headings, joined blocks, chunks and annotations."""
