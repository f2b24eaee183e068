"""Has Ray's workers do their imports while `triptych serve` is still starting Serve."""

import importlib

import ray

from deployments.loading import gc_paused
from triptych.runtime.devices.cores import usable_cores

# Ray starts a worker for each core, and keeps as many idle. A graph has no use for so many on a large machine.
_MAX_IDLE_WORKERS = 8


def worker_environment() -> dict[str, str]:
    """Ray reads these variables as it starts."""
    return {
        "RAY_preload_python_modules": "graphs.preload",
        "RAY_num_workers_soft_limit": str(min(usable_cores(), _MAX_IDLE_WORKERS)),
    }


def warm_builder() -> None:
    """Returns at once. Serve will build the graph in a task, and Ray reuses this task's worker for that one."""
    ray.remote(num_cpus=0)(_import_builder).remote()


def _import_builder() -> None:
    with gc_paused():
        importlib.import_module("graphs.app")
