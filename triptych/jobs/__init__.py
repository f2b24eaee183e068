"""Bulk captioning and parsing: inputs, the steps for each row, and the output folder."""
