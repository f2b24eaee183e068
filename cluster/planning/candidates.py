"""The ways of sharing GPUs that the planner tries."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cluster.planning.files import Traffic
from cluster.planning.queue import Deployment
from cluster.planning.replica import Model
from cluster.planning.simulation import tick_times
from cluster.scaling import LOAD_OF_FEW

# No GPU has room for two such replicas, so each new one adds a GPU's time.
_OVER_HALF = 0.501
# What is left beside one is four of these.
_PLACE = 0.124
# A light model reserves at least this many places, and its share of the memory divided by this. Above 1, the
# replicas on a GPU may not all be awake together.
_PLACES_AND_OVERCOMMITS = ((1, 2.0), (1, 1.25), (1, 1.0), (2, 1.0))
# A model that needs more of a GPU's memory than this would put a heavy neighbour to sleep with each request.
_MAX_MEMORY_SHARE = 0.75


class Candidate(NamedTuple):
    """Each model's deployment has its limits, and the fraction of a GPU that Ray reserves for a replica."""

    label: str
    models: list[Model]


def peak_work(deployment: Deployment, traffic: Traffic) -> float:
    """In replicas."""
    return float((traffic.rates(tick_times()) @ deployment.work).max())


def replica_limit(deployment: Deployment, traffic: Traffic) -> int:
    """Enough for the peak, and for the backlog of a sudden one."""
    load = deployment.stage.rules.target_load or LOAD_OF_FEW
    return min(math.ceil(1.25 * peak_work(deployment, traffic) / load) + 2, deployment.stage.max_replicas)


def candidates(models: list[Model], capacity: int, max_gpus: int) -> Iterator[list[Candidate]]:
    """Yields series, in each of which a later candidate has more room, and is likely to cost more."""
    light = [model for model in models if peak_work(model.deployment, model.traffic) < 1]
    pooled = [model for model in models if model.needed_bytes <= _MAX_MEMORY_SHARE * capacity]
    if len(pooled) > 1:
        yield [_pooled(pooled, capacity, *knobs) for knobs in _PLACES_AND_OVERCOMMITS]
    # A dict keeps one of each size of group.
    group_sizes = dict.fromkeys(math.ceil(len(light) / gpus) for gpus in range(1, min(len(light), max_gpus + 1)))
    for min_replicas in (0, 1):
        yield [_in_turns(light, size, min_replicas) for size in group_sizes]


def _pooled(models: list[Model], capacity: int, min_places: int, overcommit: float) -> Candidate:
    """Light models live beside the replicas of heavy ones, and each model grows when it gets too little time."""
    members = []
    for model in models:
        memory_share = model.needed_bytes / capacity / overcommit
        fraction = _PLACE * max(math.ceil(memory_share / _PLACE), min_places)
        if peak_work(model.deployment, model.traffic) >= 1:
            # A heavy model is always awake, and its KV cache needs room to grow.
            fraction = max(fraction + _PLACE, _OVER_HALF)
        limit = replica_limit(model.deployment, model.traffic)
        members.append(model.with_stage(gpus=round(fraction, 3), max_replicas=limit))
    return Candidate(f"{len(models)} share, and grow", members)


def _in_turns(models: list[Model], group_size: int, min_replicas: int) -> Candidate:
    """Each model has one replica, whatever memory it needs."""
    fraction = math.floor(1000 / group_size) / 1000
    members = [model.with_stage(gpus=fraction, min_replicas=min_replicas, max_replicas=1) for model in models]
    return Candidate(f"{len(models)} share{' all day' if min_replicas else ''}, {group_size} a GPU", members)
