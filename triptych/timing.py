"""Where the time went."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Timing:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start


class Stopwatch:
    """How long a stage has worked, summed over its threads."""

    def __init__(self) -> None:
        self._seconds, self._lock = 0.0, threading.Lock()

    @property
    def milliseconds(self) -> int:
        return round(self._seconds * 1000)

    def stats(self, queued: int, done: int) -> dict[str, int]:
        """`queued` and `done` are in any one unit of work. What is done sets the price of what is queued."""
        return {"busy_ms": self.milliseconds, "queued_ms": queued * self.milliseconds // max(done, 1)}

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self._seconds += time.perf_counter() - start
