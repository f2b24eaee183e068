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
    arrivals = np.random.default_rng(0).poisson(traffic.rates(times) * TICK_SECONDS).astype(float)
    queues = [Queue(host, host.stage.least) for host in hosts]
    # By tick and host.
    replicas, drains, certain, by_chance, requests = np.zeros((5, len(times), len(hosts)))
    served = np.zeros(len(times))
    for tick, (now, flow) in enumerate(zip(times.tolist(), arrivals, strict=True)):
        stages, upstream = {}, np.zeros(len(flow))
        for index, queue in enumerate(queues):
            flow, certain[tick, index], by_chance[tick, index] = queue.serve(now, TICK_SECONDS, flow)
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
    late = _late(hosts, traffic.p95_seconds, certain[day], by_chance[day])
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


def _late(hosts: list[Host], limit: float, certain: np.ndarray, by_chance: np.ndarray) -> np.ndarray:
    """[ticks, kinds]: the share of requests whose first token is late, if what they wait by chance is exponential."""
    uses = np.stack([host.work > 0 for host in hosts]).astype(float)
    slack = limit - sum(host.first for host in hosts) - np.minimum(certain, 2 * limit) @ uses
    return np.exp(-np.maximum(slack, 0) / np.maximum(by_chance @ uses, 1e-9))
