"""Plans as a table, and the best one as a plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.table import Table

from cluster.planning.files import Traffic
from cluster.planning.search import Plan
from cluster.planning.simulation import TICK_SECONDS


def pool_sizes(plan: Plan) -> dict[str, int]:
    """The most GPUs that each pool's stages hold at one time."""
    pools = np.array([host.stage.pool for host in plan.day.hosts])
    least = np.array([host.stage.gpus for host in plan.day.hosts])
    held = np.maximum(plan.day.replicas, 1) * least
    return {pool: int(held[:, pools == pool].sum(axis=1).max()) for pool in pools.tolist()}


def table(plans: list[Plan]) -> Table:
    out = Table("Placement", "Stages", "GPUs a pool", "GPU-hours a day", "Cost a day", "On time", box=None)
    for plan in plans:
        stages = zip(plan.day.hosts, plan.day.replicas.max(axis=0), strict=True)
        out.add_row(
            plan.placement,
            "\n".join(f"{host.name}: up to {most} on {host.stage.pool}" for host, most in stages),
            "\n".join(f"{pool}: {size}" for pool, size in pool_sizes(plan).items()),
            f"{plan.day.gpu_hours.sum():,.0f}",
            f"{plan.cost:,.0f}",
            f"{np.floor(plan.day.on_time * 1000) / 1000:.1%}",
        )
    return out


def plot(plan: Plan, traffic: Traffic, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    seconds = np.arange(len(plan.day.gpus)) * TICK_SECONDS
    above.stackplot(
        seconds / 3600, traffic.rates(seconds).T, labels=[kind.replace("$", r"\$") for kind in traffic.kinds]
    )
    labels = [f"{host.name} on {host.stage.pool}" for host in plan.day.hosts]
    below.stackplot(seconds / 3600, plan.day.gpus.T, labels=labels, colors=["C9", "C4", "C5", "C7"])
    above.set(
        ylabel="Requests a second", title=f"Simulated: {plan.placement}, {plan.day.gpu_hours.sum():,.0f} GPU-hours"
    )
    below.set(ylabel="GPUs", xlabel="Hour", xlim=(0, 24), xticks=range(0, 25, 3))
    for axes in (above, below):
        axes.legend(loc="upper left")
    figure.savefig(path)
