"""The cheapest way to lay out and to scale a model that meets the latency target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from cluster.planning.files import Cost, Offer, Profile, Traffic
from cluster.planning.queue import Host
from cluster.planning.simulation import Day, our_policy, simulate
from cluster.scaling import Autoscaling, Stage
from triptych.settings import ModelSettings

ON_TIME = 0.95
_HOLDS = (60, 900, 7200)
# A load is an estimate, which can be a tenth too low.
_LOADS = np.arange(12, 91, 3) / 100


@dataclass(frozen=True)
class Plan:
    day: Day
    cost: float

    @property
    def placement(self) -> str:
        return "split" if len(self.day.hosts) > 1 else "together"

    @property
    def rank(self) -> tuple[float, float]:
        """The lowest is the best."""
        return max(ON_TIME - self.day.on_time, 0), self.cost


def plans(traffic: Traffic, profiles: list[Profile], settings: ModelSettings) -> list[Plan]:
    """One for each layout, the best first."""
    return sorted((tuned(hosts, traffic) for hosts in layouts(traffic, profiles, settings)), key=lambda plan: plan.rank)


def layouts(traffic: Traffic, profiles: list[Profile], settings: ModelSettings) -> Iterator[list[Host]]:
    """All the stages together on each accelerator, and split over them in every way."""
    names = _stages(traffic, profiles)
    for profile in profiles if len(names) == 1 or not settings.decoder.span_nodes else ():
        yield [_host(names, profile, traffic, settings)]
    for chosen in product(profiles, repeat=len(names)) if len(names) > 1 else ():
        hosts = [_host([name], profile, traffic, settings) for name, profile in zip(names, chosen, strict=True)]
        if all(
            sum(h.stage.gpus for h in hosts if h.stage.pool == pool) <= n for pool, n in pools(traffic, hosts).items()
        ):
            yield hosts


def pools(traffic: Traffic, hosts: list[Host]) -> dict[str, int]:
    return {host.stage.pool: _offer(traffic, host.stage.pool).gpus for host in hosts}


def priced(day: Day, traffic: Traffic) -> Plan:
    return Plan(day, float(day.gpu_hours @ [_offer(traffic, host.stage.pool).price for host in day.hosts]))


def tuned(hosts: list[Host], traffic: Traffic) -> Plan:
    def run(hold: float, load: float) -> Plan:
        rules = Autoscaling(target_load=load, hold_seconds=hold, idle_seconds=max(hold, 300))
        ruled = [replace(host, stage=replace(host.stage, rules=rules)) for host in hosts]
        return priced(simulate(ruled, traffic, our_policy(pools(traffic, hosts))), traffic)

    return min((leanest(partial(run, hold), _LOADS) for hold in _HOLDS), key=lambda plan: plan.rank)


def leanest(run: Callable[[float], Plan], settings: np.ndarray) -> Plan:
    """The best of those that a bisection tries. Higher `settings` must be cheaper and slower."""
    low, high, tried = 0, len(settings), []
    while low < high:
        tried.append(plan := run(float(settings[middle := (low + high) // 2])))
        low, high = (middle + 1, high) if plan.day.on_time >= ON_TIME else (low, middle)
    return min(tried, key=lambda plan: plan.rank)


def _stages(traffic: Traffic, profiles: list[Profile]) -> list[str]:
    for profile in profiles:
        if missing := traffic.kinds.keys() - {kind for costs in profile.stages.values() for kind in costs}:
            raise ValueError(
                f"the profile for {profile.accelerator} has no {', '.join(sorted(missing))}; measure again"
            )
        if profile.stages.keys() != profiles[0].stages.keys():
            raise ValueError("the profiles have different stages; measure them with the same placement")
    if len(measured := {profile.accelerator for profile in profiles}) < len(profiles):
        raise ValueError("two profiles are for the same accelerator")
    if unknown := traffic.accelerators.keys() - measured:
        raise ValueError(f"no profile is for {', '.join(sorted(unknown))}; they are for {', '.join(sorted(measured))}")
    if not (names := _model_stages(profiles[0])):
        raise ValueError("the profiles have no stage of a model")
    return names


def _model_stages(profile: Profile) -> list[str]:
    """In the order in which they were measured, which is that of the kind's groups."""
    return [name for name in profile.stages if name != "media"]


def _host(names: list[str], profile: Profile, traffic: Traffic, settings: ModelSettings) -> Host:
    """A replica has whole GPUs. Stages that are together are named after, and set by, their largest."""
    name = "diffusion" if "diffusion" in names else names[-1]
    stage, costs = settings.stage(name), [[profile.stages[n].get(k, Cost()) for k in traffic.kinds] for n in names]
    gpus, size = getattr(stage, "ranks", 1), _offer(traffic, profile.accelerator).gpus
    if gpus > size:
        raise ValueError(f"a replica of the {name} needs {gpus} GPUs, but there are {size} of {profile.accelerator}")
    work, alone, first = np.array([[(c.work, c.alone, c.first) for c in row] for row in costs]).sum(axis=0).T
    limits = Stage(0, size // gpus, 0, 0, profile.accelerator, gpus)
    media = profile.stages.get("media", {}) if _model_stages(profile)[0] in names else {}
    delay = np.array([media.get(kind, Cost()).first for kind in traffic.kinds])
    return Host(name, limits, getattr(stage, "max_running", 1), work, alone, first, delay)


def _offer(traffic: Traffic, accelerator: str) -> Offer:
    return traffic.accelerators.get(accelerator, Offer())
