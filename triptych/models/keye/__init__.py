"""Keye-VL Preview and Keye-VL 1.5."""
