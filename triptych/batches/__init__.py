"""Stored files and batches. Every call here blocks, and is safe in threads and across processes."""
