"""Whether weights can fit this machine at all."""

from contextlib import suppress
from pathlib import Path

import psutil


def check_memory(needed: int) -> None:
    """The system would promise the memory, and end the process without a word once the weights were read into it."""
    there = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):  # No cgroup, or a limit of "max".
        there = min(there, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if needed > there:
        raise MemoryError(f"its weights take {needed / 1e9:,.1f} GB, but this machine has {there / 1e9:,.1f} GB")
