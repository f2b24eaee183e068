"""Sharing one machine's cores among stages.

OpenMP threads spin while they wait for each other. When two stages each run a thread on every core, a thread spins
for a partner that the system has descheduled, and both stages crawl. So on a small machine, stages hold a lock while
they compute.
"""

import fcntl
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Small models gain little from more threads.
_MAX_THREADS = 8


def usable_cores() -> int:
    """Counts the physical cores that this process and its container may use."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No cgroup, or a quota of "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(int(quota) // int(period), 1))
    return min(limits)


def stage_threads() -> int:
    return min(usable_cores(), _MAX_THREADS)


def must_share_cores() -> bool:
    return usable_cores() < 2 * stage_threads()


def set_idle_priority(processes: Iterable[psutil.Process]) -> None:
    """Gives the cores to these processes only when no stage wants them. It is for those that cannot hold the lock."""
    if sys.platform != "linux":
        return
    # A nice value would not do, because Ray's workers have one of 15 by default. Each thread has a policy of its own.
    for process in processes:
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


class CoreLock:
    """A lock across processes, which the system releases when its holder dies. Each thread needs its own object."""

    def __init__(self, folder: Path) -> None:
        self._queue = os.open(folder / "triptych-queue.lock", os.O_CREAT | os.O_RDONLY)
        self._cores = os.open(folder / "triptych-cores.lock", os.O_CREAT | os.O_RDONLY)

    @contextmanager
    def take(self) -> Iterator[None]:
        # A waiting stage holds the queue's lock, so the running stage cannot take the cores again ahead of it.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        try:
            yield
        finally:
            fcntl.flock(self._cores, fcntl.LOCK_UN)
