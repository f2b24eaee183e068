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
    """`work`, `alone` and `first` are as in `Cost`, by kind, and `delay` is the time in `media` before it.

    `stage` has its limits, its pool and its rules.
    """

    name: str
    stage: Stage
    batch: int
    work: np.ndarray
    alone: np.ndarray
    first: np.ndarray
    delay: np.ndarray


class Tick(NamedTuple):
    passed: np.ndarray  # requests that go on to the next stage, by kind
    backlog_seconds: float  # what a new request waits for certain
    wait_seconds: float = 0.0  # the mean of what it waits by chance
    chance: float = 0.0  # that it waits so at all


class Queue:
    def __init__(self, host: Host, replicas: int) -> None:
        self.host, self.running, self.starting = host, replicas, list[float]()
        self.waiting, self.load, self.calls, self.call_seconds = np.zeros(len(host.work)), 0.0, 0.0, 0.0
        self.uses = host.work > 0
        # Work that no batch makes cheaper, and of that what others must wait for, such as a prompt.
        shared = np.clip((host.alone - host.work) / max(host.batch - 1, 1), 0, host.work) * (host.alone > host.first)
        blocking = np.minimum(host.first, host.work - shared)
        self._counted = np.stack([host.work, self.uses, host.alone])
        self._rated = np.stack([host.work, host.work - shared, blocking, blocking**2])
        self._streams = bool(shared.any())

    @property
    def target(self) -> int:
        return self.running + len(self.starting)

    def scale(self, target: int, ready_at: float) -> None:
        """Serve stops replicas that are still starting first."""
        self.starting = (self.starting + [ready_at] * max(target - self.target, 0))[: max(target - self.running, 0)]
        self.running = min(self.running, target)

    def serve(self, now: float, seconds: float, arrived: np.ndarray, rates: np.ndarray) -> Tick:
        """`rates` are those by which `arrived` was drawn."""
        while self.starting and self.starting[0] <= now:
            self.running += 1
            self.starting.pop(0)
        wanting, room = self.waiting + arrived * self.uses, self.running * seconds
        work, count, alone = (self._counted @ wanting).tolist()
        done = min(room / work, 1) if work else 1.0
        self.waiting, self.load, self.calls = wanting * (1 - done), done * work / seconds, 0.0
        passed = wanting * done + arrived * ~self.uses
        if not (room and work):
            return Tick(passed, 0.0 if room else math.inf)
        # The shares of a replica's time, and the mean of what is left of the call that another finds there.
        full, own, blocking, squares = (self._rated @ rates / self.running).tolist()
        rest = squares / (2 * blocking) if blocking else 0.0
        full, own, blocking = (min(each, _FULLEST) for each in (full, own, blocking))
        # Serve chooses the shorter of two queues, which does not help a prompt that waits among many streams.
        chance, wait = _waiting(blocking, 1 if self._streams else min(self.running, 2), rest)
        inside = alone / count + wait
        if self._streams:
            inside = alone / count / (1 - own)
            for_a_place = _waiting(full, self.host.batch, inside / 2)
            chance, wait = max(chance, for_a_place[0]), wait + for_a_place[1]
        self.call_seconds = work / count
        self.calls = done * count / seconds * inside
        # A call that outlasts the tick is in service, and not waiting.
        return Tick(passed, max(work * (1 - done) / self.running - self.call_seconds, 0), wait, chance)


def _waiting(load: float, servers: int, rest: float) -> tuple[float, float]:
    """The chance of a wait, and its mean, by Sakasegawa's approximation. For one server it is exact."""
    chance = load ** (math.sqrt(2 * servers + 2) - 1)
    return chance, chance * rest / (servers * (1 - load))
