"""Keeps a job's actors within the GPUs that the config gives to each pool."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cluster.pools import Pool, fits
from deployments.topology import DeploymentSpec
from triptych.errors import JobError


def actors_within_budget(specs: Sequence[DeploymentSpec], pools: Mapping[str, Pool]) -> dict[str, int]:
    """The most actors that each deployment may have, by its name, so that all of a pool's actors fit its GPUs.

    Ray Data scales each operator by itself, so the budget is divided beforehand. Each deployment gets its minimum, and
    at least one. The rest goes to them in turn, up to their `max_replicas`, and first to later stages, which are
    usually the slower. A deployment that is in no pool keeps its `max_replicas`.
    """
    counts = {spec.name: spec.max_replicas for spec in specs}
    for name, pool in pools.items():
        members = [spec for spec in reversed(specs) if spec.pool == name and spec.gpus]
        counts |= {spec.name: max(spec.min_replicas, 1) for spec in members}
        replicas = Counter(spec.gpus for spec in members for _ in range(counts[spec.name]))
        if not fits(replicas, pool.gpus):
            terms = " + ".join(f"{spec.name} {counts[spec.name]} x {spec.gpus:g}" for spec in members)
            raise JobError(
                f"a job runs all its stages at once, and {terms} GPUs do not fit the {pool.gpus} of '{name}'"
            )
        while members:
            spec = members.pop(0)
            if counts[spec.name] < spec.max_replicas and fits(replicas + Counter([spec.gpus]), pool.gpus):
                counts[spec.name] += 1
                replicas[spec.gpus] += 1
                members.append(spec)
    return counts
