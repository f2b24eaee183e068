"""A graph without Serve, for a job's worker or a test: `media` and the cache are in this process."""

import asyncio
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from deployments.api.catalog import Catalog
from deployments.topology import CACHE, MEDIA, Topology
from graphs.config import GraphConfig
from triptych.chat.staged_cache import cache_over
from triptych.errors import load_failure
from triptych.graph.calls import Ref, StageCall
from triptych.graph.client import Backend, Middleware, Send, StageClient, chain
from triptych.graph.kind import ModelKind, TaskContext
from triptych.graph.media_stage import MediaStage, MediaThreads
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads

T = TypeVar("T")

# Two threads cannot import transformers, or build models with it, at the same time.
_LOADING = threading.Lock()


def local_catalog(
    topology: Topology,
    config: GraphConfig,
    sender: Callable[[ModelKind], Send],
    middleware: Callable[[], list[Middleware]] = list,
    media_middleware: Sequence[Middleware] = (),
) -> Catalog:
    """`sender` gives the function that takes calls to a model's own stages. Each model gets `middleware` of its own."""
    limits = config.limits
    threads = MediaThreads(stage_threads())
    pages = PageSource(limits, processes=stage_threads())
    backends: dict[str, Backend] = {}
    cache = cache_over(config.cache.max_bytes, lambda model: StageClient(backends[model]))

    def load_media(kind: ModelKind) -> dict[str, Any]:
        return {MEDIA: MediaStage(kind.load_processor(limits, pages), threads)}

    tasks = {}
    for name, kind in topology.models.items():
        send_to_stages = sender(kind)
        senders = {stage: send_to_stages for group in kind.groups for stage in group.stages}
        senders[MEDIA] = chain(LazyStages(name, partial(load_media, kind)).send, *media_middleware)
        senders[CACHE] = lambda call: call.replies(cache)
        backends[name] = _MixedBackend(senders)
        specs = [spec for spec in topology.deployments if spec.model == name]
        gpu_stages = frozenset(stage for spec in specs if spec.gpus for stage in spec.stages)
        client = StageClient(backends[name], *middleware())
        tasks[name] = kind.tasks(TaskContext(kind.model, client, limits, gpu_stages=gpu_stages))
    return Catalog(topology, tasks, sys.maxsize)


class LazyStages:
    """Stages in this process, which are loaded for their first call."""

    def __init__(self, model: str, load: Callable[[], dict[str, Any]]) -> None:
        self._model = model
        self._load = load
        self._loading: asyncio.Future[dict[str, Any]] | None = None

    async def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]:
        self._loading = self._loading or asyncio.ensure_future(asyncio.to_thread(self._load_alone))
        try:
            stages = await asyncio.shield(self._loading)
        except Exception as error:
            raise load_failure(self._model, error) from error
        async with aclosing(call.replies(stages[call.stage])) as replies:
            async for reply in replies:
                yield reply

    def _load_alone(self) -> dict[str, Any]:
        with _LOADING:
            return self._load()


class _MixedBackend:
    def __init__(self, senders: dict[str, Send]) -> None:
        self._senders = senders

    def has_stage(self, name: str) -> bool:
        return name in self._senders

    def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]:
        return self._senders[call.stage](call)

    async def put(self, value: T) -> Ref[T]:
        return Ref(value)
