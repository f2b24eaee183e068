"""How much of a core a replica takes, for the autoscaler."""

import time


class CpuLoad:
    def __init__(self) -> None:
        self._sampled_at = time.monotonic()
        self._cpu_seconds = time.process_time()

    def sample(self) -> float:
        """The share of one core since the last sample, and at most 1."""
        now = time.monotonic()
        cpu_seconds = time.process_time()
        load = (cpu_seconds - self._cpu_seconds) / max(now - self._sampled_at, 1e-3)
        self._sampled_at = now
        self._cpu_seconds = cpu_seconds
        return min(load, 1)
