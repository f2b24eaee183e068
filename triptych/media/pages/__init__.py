"""The pages of a PDF or a scan, as images."""
