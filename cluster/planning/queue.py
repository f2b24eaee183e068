"""One deployment in a simulation. Requests are a fluid, and the waits within a tick come from queueing theory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cluster.scaling import Stage

# Above this, it is the backlog that makes requests wait.
_FULLEST = 0.98


@dataclass(frozen=True)
class Host:
    """`work`, `alone` and `first` are as in `Cost`, by kind. `stage` has its limits, its pool and its rules."""

    name: str
    stage: Stage
    batch: int
    work: np.ndarray
    alone: np.ndarray
    first: np.ndarray


class Tick(NamedTuple):
    passed: np.ndarray  # requests that go on to the next stage, by kind
    backlog_seconds: float  # what a new request waits for certain
    wait_seconds: float  # the mean of what it waits by chance


class Queue:
    def __init__(self, host: Host, replicas: int) -> None:
        self.host, self.running, self.starting = host, replicas, list[float]()
        self.waiting, self.load, self.calls, self.call_seconds = np.zeros(len(host.work)), 0.0, 0.0, 0.0
        self.uses = host.work > 0
        # Work that no batch makes cheaper, and of that what others must wait for, such as a prompt.
        shared = np.clip((host.alone - host.work) / max(host.batch - 1, 1), 0, host.work) * (host.alone > host.first)
        blocking = np.minimum(host.first, host.work - shared)
        self._sums = np.stack([host.work, host.work - shared, blocking, blocking**2, host.alone, self.uses])
        self._streams = bool(shared.any())

    @property
    def target(self) -> int:
        return self.running + len(self.starting)

    def scale(self, target: int, ready_at: float) -> None:
        """Serve stops replicas that are still starting first."""
        self.starting = (self.starting + [ready_at] * max(target - self.target, 0))[: max(target - self.running, 0)]
        self.running = min(self.running, target)

    def serve(self, now: float, seconds: float, arrived: np.ndarray) -> Tick:
        while self.starting and self.starting[0] <= now:
            self.running += 1
            self.starting.pop(0)
        wanting, room = self.waiting + arrived * self.uses, self.running * seconds
        work, own, blocking, squares, alone, count = (self._sums @ wanting).tolist()
        done = min(room / work, 1) if work else 1.0
        self.waiting, self.load, self.calls = wanting * (1 - done), done * work / seconds, 0.0
        passed = wanting * done + arrived * ~self.uses
        if not (room and work):
            return Tick(passed, 0.0 if room else math.inf, 0.0)
        # The shares of a replica's time.
        full, own, blocking = (min(done * each / room, _FULLEST) for each in (work, own, blocking))
        wait = done * squares / room / (2 * (1 - blocking))  # Pollaczek and Khinchine's
        inside = alone / count + wait
        if self._streams:
            # Streams slow each other down, and wait for a place in the batch (Sakasegawa's approximation).
            inside, batch = alone / count / (1 - own), self.host.batch
            wait += full ** (math.sqrt(2 * batch + 2) - 1) / (batch * (1 - full)) * inside / 2
        self.calls, self.call_seconds = done * count / seconds * inside, work / count
        return Tick(passed, work * (1 - done) / self.running, wait)
