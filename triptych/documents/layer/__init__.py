"""Reads a PDF page from its text layer, with no model. It runs in the PDFium process, and `page.py` has the steps."""
