"""Turns the statuses of cuda-bindings' calls, to the driver or to NVRTC, into exceptions."""

from typing import Any

import torch


def checked(result: tuple[Any, ...]) -> Any:
    """A call returns a status, and then any value."""
    status, *values = result
    # The driver and NVRTC give the same numbers to different errors.
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if status.value:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None
