"""For a pipeline's tests: a config's models in this process, with no Ray."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from deployments.api.handles import open_models
from graphs.config import GraphConfig
from graphs.layout import resolve_models
from graphs.local_graph import LazyStages, local_catalog
from graphs.local_models import disconnect
from graphs.serve_file import read_serve_file
from triptych import Models
from triptych.graph.client import Send
from triptych.graph.kind import Hardware, ModelKind

__all__ = ["local_models"]

# What all the models together may take of a GPU's memory.
_GPU_MEMORY = 0.9


@asynccontextmanager
async def local_models(config: str | Path | dict[str, Any] | None = None) -> AsyncIterator[Models]:
    """`config` is a config file, or its application's `args`. A model is loaded for its first call."""
    if isinstance(config, dict):
        graph = GraphConfig.model_validate(config)
    else:
        _, graph = read_serve_file(Path(config) if config else None, None, None)
    topology = resolve_models(graph)
    async with AsyncExitStack() as held:

        def load(kind: ModelKind) -> dict[str, Any]:
            from triptych.runtime.devices.device import finds_gpu

            stages: dict[str, Any] = {}
            for group in kind.groups:
                gpu_memory = _GPU_MEMORY / len(topology.models) if group.settings.gpus != 0 and finds_gpu() else 0
                loaded = kind.load_stages(group.stages, Hardware(gpu_memory, Path(tempfile.gettempdir())))
                held.callback(loaded.close)
                if "decoder" in group.stages:
                    held.push_async_callback(disconnect, kind, loaded)
                stages |= loaded.stages
            return stages

        def sender(kind: ModelKind) -> Send:
            return LazyStages(kind.model.name, lambda: load(kind)).send

        with open_models(local_catalog(topology, graph, sender), graph.limits) as models:
            yield models
