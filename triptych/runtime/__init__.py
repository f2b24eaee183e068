"""Devices, checkpoints and kernels, and the thread on which a stage uses its device."""
