"""Devices, checkpoints and kernels, and a stage's thread on its device."""
