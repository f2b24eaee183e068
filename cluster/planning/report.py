"""Plans as a table, and the best one as a plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.table import Table

from cluster.planning.files import Traffic
from cluster.planning.search import Plan
from cluster.planning.simulation import TICK_SECONDS


def pool_sizes(plan: Plan) -> dict[str, int]:
    """Each pool's peak number of GPUs, with at least one replica of each of its stages."""
    pools = np.array([deployment.stage.pool for deployment in plan.day.deployments])
    replica_gpus = np.array([deployment.stage.gpus for deployment in plan.day.deployments])
    held = np.maximum(plan.day.replicas, 1) * replica_gpus
    return {pool: int(held[:, pools == pool].sum(axis=1).max()) for pool in pools.tolist()}


def table(plans: list[Plan]) -> Table:
    result = Table("Placement", "Stages", "GPUs a pool", "GPU-hours a day", "Cost a day", "On time", box=None)
    for plan in plans:
        stages = zip(plan.day.deployments, plan.day.replicas.max(axis=0), strict=True)
        result.add_row(
            plan.placement,
            "\n".join(f"{deployment.name}: up to {peak} on {deployment.stage.pool}" for deployment, peak in stages),
            "\n".join(f"{pool}: {size}" for pool, size in pool_sizes(plan).items()),
            f"{plan.day.gpu_hours.sum():,.0f}",
            f"{plan.cost:,.0f}",
            f"{np.floor(plan.day.on_time * 1000) / 1000:.1%}",
        )
    return result


def plot(plan: Plan, traffic: Traffic, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    seconds = np.arange(len(plan.day.gpus)) * TICK_SECONDS
    # Matplotlib would read text between dollar signs as a formula.
    request_types = [name.replace("$", r"\$") for name in traffic.kinds]
    above.stackplot(seconds / 3600, traffic.rates(seconds).T, labels=request_types)
    labels = [f"{deployment.name} on {deployment.stage.pool}" for deployment in plan.day.deployments]
    below.stackplot(seconds / 3600, plan.day.gpus.T, labels=labels, colors=["C9", "C4", "C5", "C7"])
    above.set(
        ylabel="Requests a second", title=f"Simulated: {plan.placement}, {plan.day.gpu_hours.sum():,.0f} GPU-hours"
    )
    below.set(ylabel="GPUs", xlabel="Hour", xlim=(0, 24), xticks=range(0, 25, 3))
    for axes in (above, below):
        axes.legend(loc="upper left")
    figure.savefig(path)
