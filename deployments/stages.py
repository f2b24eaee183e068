"""Loading a group of stages into a Ray worker: a Serve replica, or a job's actor."""

import hashlib
import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from cluster.sharing import Sharing
from deployments.loading import gc_paused
from triptych.graph.kind import Hardware, LoadedStages, ModelKind, StageGroup
from triptych.runtime.checkpoints.prefetch import prefetch
from triptych.runtime.devices.memory import memory_capacity
from triptych.settings import ParallelSettings

if TYPE_CHECKING:
    from deployments.ranks import RankGroup
    from deployments.tenancy import Tenancy

logger = logging.getLogger("ray.serve")

# The rest of a shared GPU is a margin, for a replica that uses more than it was expected to.
_SHAREABLE = 0.96


def load_stages(kind: ModelKind, group: StageGroup, gpu_memory: float) -> tuple[LoadedStages, "RankGroup | None"]:
    """Returns the stages, and the actors of any further tensor-parallel ranks. `gpu_memory` is a share of one GPU."""
    _before_importing_torch(kind, group)
    return _load(kind, group, gpu_memory)


def _before_importing_torch(kind: ModelKind, group: StageGroup) -> None:
    if group == kind.groups[-1] and not kind.model.has_random_weights:
        # The earlier stages read only a small part of the checkpoint.
        prefetch(kind.model.checkpoint)
    # Huge pages, for weights that a CPU streams through on every step. Torch reads this once, at its first use.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _load(kind: ModelKind, group: StageGroup, gpu_memory: float) -> tuple[LoadedStages, "RankGroup | None"]:
    model = kind.model
    start = time.monotonic()
    # vLLM's Ray executor runs in a child process, which must find this cluster.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    logger.info(f"Loading the {' and '.join(group.stages)} of '{model.name}' from {model.settings.source}")
    with gc_paused():
        hardware = Hardware(_usable_gpu_memory(gpu_memory, model.name), Path(ray.get_runtime_context().get_temp_dir()))
        if group.needs_ranks:
            loaded, ranks = _load_sharded(kind, group, hardware)
        else:
            loaded = kind.load_stages(group.stages, hardware)
            ranks = None
    logger.info(f"Loaded '{model.name}' in {time.monotonic() - start:.0f} s")
    logger.info(f"'{model.name}' runs with {loaded.runtime_info}")
    return loaded, ranks


def _usable_gpu_memory(gpu_memory: float, model: str) -> float:
    if not gpu_memory:
        return 0
    from triptych.runtime.devices.device import finds_gpu

    if finds_gpu():
        return gpu_memory
    logger.warning(f"Ray gave '{model}' a GPU, but torch finds none on this node, so it runs on the CPU")
    return 0


def _load_sharded(kind: ModelKind, group: StageGroup, hardware: Hardware) -> tuple[LoadedStages, "RankGroup | None"]:
    from deployments.ranks import RankGroup

    assert isinstance(group.settings, ParallelSettings)
    if not kind.model.has_random_weights:
        kind.download()  # Here, so that a failed download is reported as one, and not as a rank's death.
    ranks = RankGroup(group.settings.ranks, bool(hardware.gpu_memory), group.settings.span_nodes)
    try:
        return kind.load_stages(group.stages, replace(hardware, ranks=ranks.ranks)), ranks
    except BaseException:
        ranks.close()
        raise


def load_sharing(
    kind: ModelKind, group: StageGroup, gpu_memory: float, rules: Sharing
) -> tuple[LoadedStages, "Tenancy | None"]:
    """Loads stages that share `gpu_memory` with the other such replicas on their GPU."""
    _before_importing_torch(kind, group)
    with gc_paused():
        import torch

        from deployments.tenancy import Seat, Tenancy

    if torch.backends.mps.is_available():
        # Apple's GPU uses the machine's own memory, so its weights have nowhere to go.
        return _load(kind, group, gpu_memory)[0], None
    model = kind.model
    if model.checkpoint.on_hub and not model.has_random_weights:
        kind.download()  # Here, so that no other replica sleeps for it.
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_capacity()
    capacity = min(int(total * gpu_memory * _SHAREABLE), rules.max_gpu_bytes or total)
    context = ray.get_runtime_context()
    gpu = f"{context.get_node_id()} {context.get_accelerator_ids()['GPU']}"
    key = hashlib.sha256(repr((model.settings, model.checkpoint, group, capacity)).encode()).hexdigest()
    seat = Seat(Path(context.get_temp_dir()), gpu, device, capacity, key, can_end=not group.settings.min_replicas)
    tenancy = Tenancy(seat, rules)
    with tenancy.loading():
        loaded, _ = _load(kind, group, capacity / total)
    return loaded, tenancy
