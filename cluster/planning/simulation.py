"""A day of traffic through a model's deployments, under an autoscaling policy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cluster.planning.files import DAY_SECONDS, Traffic
from cluster.planning.queue import Host, Queue
from cluster.scaling import Memory, Stage, decide

TICK_SECONDS = 10
# Simulated before the day and not counted, so that it begins as the day before would have left it.
_LEAD_TICKS = 720

Policy = Callable[[float, dict[str, Stage]], dict[str, int]]


@dataclass(frozen=True)
class Day:
    """The arrays are [ticks, hosts]. Both count replicas that are starting, and `gpus` also those that drain."""

    hosts: list[Host]
    replicas: np.ndarray
    gpus: np.ndarray
    on_time: float
    served: float
    most_requests: float

    @property
    def gpu_hours(self) -> np.ndarray:
        return self.gpus.sum(axis=0) * TICK_SECONDS / 3600


def our_policy(pools: dict[str, int]) -> Policy:
    memories: dict[str, Memory] = {}

    def policy(now: float, stages: dict[str, Stage]) -> dict[str, int]:
        targets, new = decide(now, stages, pools, memories)
        memories.update(new)
        return targets

    return policy


def simulate(hosts: list[Host], traffic: Traffic, policy: Policy) -> Day:
    """Arrivals are Poisson, and the same in every run."""
    times = np.arange(-_LEAD_TICKS, DAY_SECONDS // TICK_SECONDS) * float(TICK_SECONDS)
    rates = traffic.rates(times)
    arrivals = np.random.default_rng(0).poisson(rates * TICK_SECONDS).astype(float)
    queues = [Queue(host, host.stage.least) for host in hosts]
    # By tick and host.
    replicas, drains, requests = np.zeros((3, len(times), len(hosts)))
    waits = np.zeros((len(times), len(hosts), 3))
    served = np.zeros(len(times))
    for tick, (now, flow) in enumerate(zip(times.tolist(), arrivals, strict=True)):
        stages, upstream = {}, np.zeros(len(flow))
        for index, queue in enumerate(queues):
            flow, *waits[tick, index] = queue.serve(now, TICK_SECONDS, flow, rates[tick])
            upstream = upstream + queue.waiting
            stages[queue.host.name] = stage = _seen(queue, float(upstream @ queue.uses))
            requests[tick, index] = stage.calls + queue.waiting.sum()
        served[tick], targets = flow.sum(), policy(now + TICK_SECONDS, stages)
        for index, queue in enumerate(queues):
            target, replicas[tick, index] = targets[queue.host.name], queue.target
            if target and not queue.running and queue.waiting.any():
                target = max(queue.target, 1)  # Serve's rule for a deployment that has requests and no replica.
            if target < queue.running and queue.load:
                a_call = queue.calls * queue.call_seconds / queue.load
                drains[tick, index] = (queue.running - target) * a_call / TICK_SECONDS
            queue.scale(target, now + TICK_SECONDS + traffic.start_seconds)
    day = times >= 0
    late = _late(hosts, traffic.p95_seconds, *waits[day].transpose(2, 0, 1))
    on_time = 1 - float((late * arrivals[day]).sum() / max(arrivals[day].sum(), 1))
    gpus, most = (replicas + drains) * [host.stage.gpus for host in hosts], float(requests[day].sum(axis=1).max())
    return Day(hosts, replicas[day].astype(int), gpus[day], on_time, float(served[day].sum()), most)


def _seen(queue: Queue, waiting: float) -> Stage:
    return replace(
        queue.host.stage,
        target=queue.target,
        running=queue.running,
        load=queue.load,
        calls=queue.calls,
        waiting=waiting,
        call_seconds=queue.call_seconds,
    )


def _late(hosts: list[Host], limit: float, certain: np.ndarray, mean: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """[ticks, kinds]: the share of requests whose first token is late, if a wait by chance is exponential."""
    uses = np.stack([host.work > 0 for host in hosts]).astype(float)
    slack = limit - sum(host.first + host.delay for host in hosts) - np.minimum(certain, 2 * limit) @ uses
    waiting = 1 - np.exp(np.log1p(-chance) @ uses)
    return np.where(slack < 0, 1, waiting * np.exp(-waiting * np.maximum(slack, 0) / np.maximum(mean @ uses, 1e-9)))
