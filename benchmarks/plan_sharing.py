"""The planner's simulated GPU against a real shared one. Both get the same Poisson arrivals.

A request's latency is the time to its first token, or to the whole of its page or image.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.client import ask_all
from benchmarks.sharing_models import ANSWER_TOKENS, PICTURE, answer
from cluster.planning.files import Cost, Offer, Profile, RequestType, Traffic
from cluster.planning.gpu import SharedGpu
from cluster.planning.replica import Calls, Model, Replica
from cluster.planning.search import layouts
from triptych.settings import ModelSettings

_PHASE_SECONDS = 8
# Requests a second. Each chat model gets `_CHAT_RATE`.
_RATES = {"image": 0.5, "parse": 1.0}
_CHAT_RATE = 3.0
_BURST = 8
_STEP_SECONDS = 0.05
# The simulation loads its models in this time before the first arrival, and ends as long after the last.
_MARGIN_SECONDS = 60


class Arrival(NamedTuple):
    at: float
    model: str


def request(url: str, model: str, tiny: bool) -> tuple[float, float]:
    """Returns its latency, and the time to its end."""
    start = time.perf_counter()
    if model in _RATES:
        answer(url, model, tiny)
        return time.perf_counter() - start, time.perf_counter() - start
    return ask_all(url, model, [[PICTURE]], ANSWER_TOKENS)[0].first_token, time.perf_counter() - start


def measure_cost(url: str, model: str, tiny: bool) -> Cost:
    """On a server that does not share. A chat request's work is its prefill, and its part of a full batch's steps."""
    first, alone = map(median, zip(*(request(url, model, tiny) for _ in range(3)), strict=True))
    count = _BURST if model in _RATES else 8 * _BURST
    start = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: request(url, model, tiny), range(count)))
    return Cost(work=(time.perf_counter() - start) / count, alone=alone, first=first)


def draw_arrivals(phases: Sequence[Sequence[str]], seconds: float) -> list[Arrival]:
    random = np.random.default_rng(0)
    arrivals = []
    for index, phase in enumerate(phases):
        for model in phase:
            count = random.poisson(_RATES.get(model, _CHAT_RATE) * seconds)
            arrivals += [Arrival(at, model) for at in (index + random.random(count)) * seconds]
    return sorted(arrivals)


def share_on_time(
    arrivals: list[Arrival], costs: dict[str, Cost], stages: dict[str, Any], offer: Offer, limit: float
) -> float:
    """The planner's prediction, for a latency target of `limit` seconds."""
    gpu = SharedGpu(offer)
    for name, cost in costs.items():
        day = {"kinds": {"any": RequestType()}, "hours": {0: {"any": 1}}, "p95_seconds": limit, "start_seconds": 1}
        traffic = Traffic.model_validate(day | {"model": name})
        profile = Profile(format=1, accelerator="any", stages={"decoder": {"any": cost}})
        (deployment,) = next(layouts(traffic, [profile], ModelSettings(source="any")))
        model = Model(deployment, traffic, stages[name]["weight_bytes"], stages[name]["needed_bytes"])
        gpu.replicas.append(Replica(name, model, -_MARGIN_SECONDS))
    replicas = {replica.name: replica for replica in gpu.replicas}
    waiting = arrivals[::-1]
    for now in np.arange(-_MARGIN_SECONDS, arrivals[-1].at + _MARGIN_SECONDS, _STEP_SECONDS):
        while waiting and waiting[-1].at <= now:
            at, name = waiting.pop()
            replicas[name].accept(now, Calls(at, replicas[name].model.call_costs()[0], 1))
        gpu.step(now, _STEP_SECONDS)
    return sum(replica.model.on_time for replica in gpu.replicas) / len(arrivals)


def compare(
    url: str, phases: Sequence[Sequence[str]], costs: dict[str, Cost], stages: dict[str, Any], capacity: int, tiny: bool
) -> None:
    """`stages` is from `/v1/graph`, after some wakes. It gives each model's memory, and the rate of copying."""
    arrivals = draw_arrivals(phases, 1 if tiny else _PHASE_SECONDS)
    start = time.perf_counter()

    def send(arrival: Arrival) -> float:
        time.sleep(max(start + arrival.at - time.perf_counter(), 0))
        return request(url, arrival.model, tiny)[0]

    with ThreadPoolExecutor(len(arrivals)) as pool:
        latencies = list(pool.map(send, arrivals))
    copied = sum(stage["weight_bytes"] * stage["wakes"] for stage in stages.values())
    copy_rate = 1000 * copied / sum(stage["wake_ms"] for stage in stages.values())
    offer = Offer(memory_bytes=capacity, copy_bytes_per_second=copy_rate)
    limits = np.geomspace(0.01, 40, 10 if tiny else 100)
    shares = [share_on_time(arrivals, costs, stages, offer, limit) for limit in limits]
    mean = np.trapezoid(1 - np.array(shares), limits) + limits[0]
    p95 = np.interp(0.95, shares, limits)
    print(f"{len(arrivals)} Poisson arrivals, with weights copied at {copy_rate / 1e9:.0f} GB/s")
    print(f"Mean latency: {np.mean(latencies):.2f} s, and the planner predicts {mean:.2f} s")
    print(f"p95 latency: {np.percentile(latencies, 95):.2f} s, and the planner predicts {p95:.2f} s")
