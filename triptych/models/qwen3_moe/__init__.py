"""Qwen3 and Qwen3-VL with mixtures of experts."""
