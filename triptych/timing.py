"""Where the time went."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Timing:
    """The seconds that one request has spent in each stage."""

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
        self._seconds = 0.0
        self._lock = threading.Lock()

    @property
    def milliseconds(self) -> int:
        return round(self._seconds * 1000)

    def stats(self, queued: int, done: int) -> dict[str, int]:
        """Estimates the time for the queued work from the time of what is done. Both counts are in the same unit."""
        return {"busy_ms": self.milliseconds, "queued_ms": queued * self.milliseconds // max(done, 1)}

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self._seconds += time.perf_counter() - start
