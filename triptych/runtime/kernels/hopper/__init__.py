"""Attention for Hopper GPUs (H100, H200) in CUDA C++, which NVRTC compiles at its first use."""
