"""Loading a model's stages into a Ray worker: a Serve replica, or a job's actor."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from deployments.loading import importing
from triptych.models.model import Model
from triptych.settings import StageName

logger = logging.getLogger("ray.serve")


@contextmanager
def loading(model: Model, names: tuple[StageName, ...], gpu_memory: float) -> Iterator[tuple[float, Path]]:
    """Import torch inside it. It gives the share of a GPU to use, and the folder for the locks on the cores."""
    start = time.monotonic()
    # Huge pages, for weights that a CPU streams through on every step. Torch reads this once, at its first use.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # vLLM's Ray executor runs in a child process, which must find this cluster.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    logger.info(f"Loading the {' and '.join(names)} of '{model.name}' from {model.settings.source}")
    with importing():
        from triptych.runtime.devices.device import finds_gpu

        if gpu_memory and not finds_gpu():
            logger.warning(f"Ray gave '{model.name}' a GPU, but torch finds none on this node, so it runs on the CPU")
            gpu_memory = 0
        yield gpu_memory, Path(ray.get_runtime_context().get_temp_dir())
    logger.info(f"Loaded '{model.name}' in {time.monotonic() - start:.0f} s")


def load_stages(
    model: Model, names: tuple[StageName, ...], gpu_memory: float
) -> tuple[dict[StageName, Any], dict[str, str]]:
    """The stages, and the facts for their report."""
    with loading(model, names, gpu_memory) as (gpu_memory, lock_folder):
        from triptych.models.registry import open_family
        from triptych.runtime.devices.device import claim, loading_threads

        family: Any = open_family(model)
        stages: dict[StageName, Any] = {}
        if "encoder" in names:
            from triptych.chat.encoder import Encoder

            device = claim("encoder", model.settings.dtype_of("encoder"), gpu_memory, lock_folder)
            with loading_threads():
                stages["encoder"], runtime_info = Encoder(family, device), device.runtime_info
            stages["encoder"].warm_up()
        if "decoder" in names:
            from triptych.chat.decoder import Decoder
            from triptych.engines.choice import open_engine

            engine = open_engine(family, gpu_memory, lock_folder, logger.info)
            stages["decoder"], runtime_info = Decoder(family, engine), engine.runtime_info
    logger.info(f"'{model.name}' runs with {runtime_info}")
    return stages, runtime_info
