"""Gives the GIL to the threads that launch a GPU's kernels, ahead of the others in their process.

Each call into torch or CUDA releases the GIL, and a step or an encoder's batch makes dozens or hundreds of them. While
another thread is busy, each call waits a switch interval to get the GIL back, and the GPU runs out of work. So busy
threads call `give_way` between their jobs, and sleep there until the launch has ended.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# An encoder's batch takes about 30 ms to upload and launch. One past this limit is compiling, or waits for the GPU.
MAX_LAUNCH_SECONDS = 0.1
# Beyond a first burst, a thread gives way for no more than this share of its time. Launches may follow back to back.
MAX_WAITING_SHARE = 0.5
_BURST_SECONDS = 0.1


class _Launch:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.deadline = time.monotonic() + MAX_LAUNCH_SECONDS
        self.ended = threading.Event()


class _Waiter(threading.local):
    # Each wait moves this time on, by the wait divided by its share. The thread gives way unless it is far ahead.
    settled_at = 0.0


_launches: set[_Launch] = set()
_waiter = _Waiter()


@contextmanager
def launching() -> Iterator[None]:
    """Put it around code that queues work on a GPU."""
    launch = _Launch()
    _launches.add(launch)
    try:
        yield
    finally:
        _launches.remove(launch)
        launch.ended.set()


def give_way() -> None:
    """Blocks while another thread launches kernels. It is meant to block an event loop too."""
    for launch in _launches.copy():
        start = time.monotonic()
        if launch.thread != threading.get_ident() and _waiter.settled_at < start + _BURST_SECONDS:
            launch.ended.wait(launch.deadline - start)
            waited = time.monotonic() - start
            _waiter.settled_at = max(_waiter.settled_at, start) + waited / MAX_WAITING_SHARE
