"""Kernels for CPUs, which Numba compiles on first use, so that no C compiler is needed."""
