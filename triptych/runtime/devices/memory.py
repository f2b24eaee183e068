"""Checks that a model's weights can fit this machine at all."""

from contextlib import suppress
from pathlib import Path

import psutil


def memory_capacity() -> int:
    capacity = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):  # No cgroup, or a limit of "max".
        capacity = min(capacity, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(capacity)


def check_memory(needed: int) -> None:
    """Without this check, Linux would overcommit the memory, and kill the process while the weights were read."""
    capacity = memory_capacity()
    if needed > capacity:
        raise MemoryError(f"its weights take {needed / 1e9:,.1f} GB, but this machine has {capacity / 1e9:,.1f} GB")
