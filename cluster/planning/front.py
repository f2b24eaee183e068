"""Sizes the ingress and `media`, which run on CPUs and which all of a graph's requests pass through."""

import math
from dataclasses import dataclass

import numpy as np

from cluster.planning.files import Profile, Traffic
from cluster.planning.queue import queueing_wait
from cluster.planning.simulation import tick_times
from triptych.graph.media_stage import MEDIA

_PEAK_LOAD = 0.8
_CORES_PER_MEDIA_REPLICA = 2
# No profile has the ingress's work. This is a request's cost in a process that calls through Serve's handles.
_INGRESS_SECONDS = 0.008


@dataclass(frozen=True)
class Front:
    """Replicas for the day's peak, and a request's mean wait for them then."""

    ingress_replicas: int
    media_replicas: int
    wait_seconds: float


def size_front(models: list[tuple[Traffic, Profile]]) -> Front:
    times = tick_times()
    requests, cores, second_moment = np.zeros((3, len(times)))
    for traffic, profile in models:
        rates = traffic.rates(times)
        work = np.array([cost.work for cost in profile.costs(MEDIA, traffic)])
        requests += rates.sum(axis=1)
        cores += rates @ work
        second_moment += rates @ work**2
    ingress_replicas, ingress_wait = _size(requests.max() * _INGRESS_SECONDS, 1, _INGRESS_SECONDS / 2)
    peak = cores.argmax()
    residual = second_moment[peak] / (2 * cores[peak]) if cores[peak] else 0.0
    media_replicas, media_wait = _size(cores[peak], _CORES_PER_MEDIA_REPLICA, residual)
    return Front(ingress_replicas, media_replicas, float(ingress_wait + media_wait))


def _size(cores: float, cores_per_replica: int, residual: float) -> tuple[int, float]:
    replicas = max(math.ceil(cores / cores_per_replica / _PEAK_LOAD), 1)
    _, wait = queueing_wait(cores / cores_per_replica / replicas, cores_per_replica, residual)
    return replicas, wait
