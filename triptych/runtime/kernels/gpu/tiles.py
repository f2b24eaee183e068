"""Tile sizes for the Triton attention kernels, chosen to fit the GPU's shared memory."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# `tl.dot` takes no smaller operands.
_MIN_TILE = 16
# This allows for reductions and block tables.
_SCRATCH_BYTES = 1024


class GpuLimits(NamedTuple):
    major: int
    shared_memory: int


@cache
def gpu_limits(device: torch.device) -> GpuLimits:
    """Returns the major compute capability, and the bytes of shared memory that one program may have."""
    if device.type != "cuda":
        # Triton's interpreter runs an H100's tiles.
        return GpuLimits(9, 227 * 1024)
    properties = torch.cuda.get_device_properties(device)
    # The type stubs of torch lack this property.
    return GpuLimits(properties.major, properties.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def fit_tiles(queries: Tensor, rows: int, keys: int, columns: int, kv_buffers: int) -> tuple[int, int]:
    """Halves a program's query rows, or its keys in one round, until its tiles fit.

    Shared memory holds the queries, the attention weights, and `kv_buffers` prefetched tiles of keys and values.
    """
    gpu = gpu_limits(queries.device)
    # Before Ampere, Triton uses no tensor cores, and widens the operands of a matmul to float32.
    element_size = queries.element_size() if gpu.major >= 8 else 4
    capacity = (gpu.shared_memory - _SCRATCH_BYTES) // element_size
    while rows * (columns + keys) + 2 * kv_buffers * keys * columns > capacity and max(rows, keys) > _MIN_TILE:
        if rows > keys:
            rows //= 2
        else:
            keys //= 2
    return rows, keys
