"""GPU pools, and each deployment's share of one."""

import math
from collections import Counter
from dataclasses import dataclass

from pydantic import PositiveInt

from triptych.settings import Settings, StageSettings


class Pool(Settings):
    gpus: PositiveInt
    accelerator: str | None = None


@dataclass(frozen=True)
class Demand:
    """On a single GPU, shares go by `weight`."""

    deployment: str
    model: str
    weight: int
    settings: StageSettings


@dataclass(frozen=True)
class Share:
    """What one replica gets: GPUs or a fraction of one to be scheduled by, and a fraction of each one's memory."""

    gpus: float = 0.0
    memory: float = 0.0
    pool: str | None = None
    accelerator: str | None = None


def divide(demands: list[Demand], pools: dict[str, Pool], cluster_gpus: int) -> dict[str, Share]:
    """By deployment name. With no pools, the cluster's GPUs are the one pool; with no GPUs either, all is on CPUs."""
    shares = {demand.deployment: Share() for demand in demands}
    on_gpu = [(demand, _pool_of(demand, pools)) for demand in demands if demand.settings.gpus != 0]
    for name, pool in pools.items():
        shares |= _divide([demand for demand, its in on_gpu if its == name], name, pool.gpus, pool.accelerator)
    if not pools:
        wanting = [demand for demand, _ in on_gpu if cluster_gpus or demand.settings.gpus]
        shares |= _divide(wanting, None, cluster_gpus, None)
    return shares


def _pool_of(demand: Demand, pools: dict[str, Pool]) -> str | None:
    name = demand.settings.pool
    if name is None and len(pools) <= 1:
        return next(iter(pools), None)
    if name not in pools:
        problem = "names no pool" if name is None else f"names the unknown pool '{name}'"
        raise ValueError(f"{demand.deployment} {problem}; the pools are {list(pools)}, and gpus: 0 means the CPU")
    return name


def _divide(demands: list[Demand], pool: str | None, size: int, accelerator: str | None) -> dict[str, Share]:
    where = f"pool '{pool}'" if pool else "the cluster"
    gpus = {d.deployment: d.settings.fixed_gpus for d in demands if d.settings.fixed_gpus}
    fixed = [d for d in demands if d.deployment in gpus]
    rest = [d for d in demands if d.deployment not in gpus]
    least = {d.deployment: d.settings.min_replicas for d in demands}
    for d in fixed:
        if gpus[d.deployment] > size and not d.settings.min_replicas:
            raise ValueError(f"a replica of {d.deployment} needs {gpus[d.deployment]:g} GPUs, but {where} has {size}")
    _check_room(fixed, least, gpus, where, size)

    # The rest share what is left when every stage is at its most replicas.
    left = size - sum(gpus[d.deployment] * d.settings.replica_limit for d in fixed)
    if rest and left < 0.01:
        raise ValueError(f"{where} has no GPU left for {', '.join(d.deployment for d in rest)}; set their gpus")
    for demand in rest:
        if left <= 1:
            share = left * demand.weight / sum(d.weight * d.settings.replica_limit for d in rest)
        else:
            # Equal fractions fill whole GPUs in whatever order Ray places them.
            share = 1 / math.ceil(sum(d.settings.replica_limit for d in rest) / math.floor(left))
        gpus[demand.deployment] = math.floor(share * 1000 + 1e-6) / 1000
    # Beside every minimum, there must be room for all the stages of any one model.
    for model in dict.fromkeys(d.model for d in demands):
        awake = {d.deployment: max(d.settings.min_replicas, 1) for d in demands if d.model == model}
        _check_room(demands, least | awake, gpus, where, size)
    return {
        d.deployment: Share(gpus[d.deployment], d.settings.gpu_memory or min(gpus[d.deployment], 1), pool, accelerator)
        for d in demands
    }


def _check_room(demands: list[Demand], counts: dict[str, int], gpus: dict[str, float], where: str, size: int) -> None:
    replicas = Counter(gpus[d.deployment] for d in demands for _ in range(counts[d.deployment]))
    terms = " + ".join(f"{name} {counts[name]} x {gpus[name]:g}" for name in gpus if counts[name])
    if (needed := sum(replicas.elements())) > size + 1e-6:
        raise ValueError(f"{terms} = {needed:g} GPUs, but {where} has {size}")
    if not fits(replicas, size):
        raise ValueError(f"{terms} do not fit on the {size} GPUs of {where}, since none can span two; set smaller gpus")


def fits(replicas: Counter[float], size: int) -> bool:
    """`replicas` counts them by their GPUs. A fraction cannot span two GPUs."""
    # How many GPUs have each number of thousandths free.
    free = Counter({1000: size - round(sum(gpus * count for gpus, count in replicas.items() if gpus >= 1))})
    for share in sorted((round(gpus * 1000) for gpus in replicas.elements() if gpus < 1), reverse=True):
        if not (room := min((room for room, count in free.items() if count > 0 and room >= share), default=0)):
            return False
        free.update({room: -1, room - share: 1})
    return free[1000] >= 0
