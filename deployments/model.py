"""A model's deployments. A replica holds one group of its stages, whatever its kind."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from cluster.sharing import Sharing
from deployments.loading import Loaded, shorten_python_pauses
from deployments.meter import Meter
from deployments.report import Report, work_ms
from deployments.server import StageServer
from deployments.stages import load_sharing, load_stages
from triptych.errors import Interrupted, MediaLost
from triptych.graph.calls import StageCall
from triptych.graph.client import Middleware, Replies, Send
from triptych.graph.kind import LoadedStages, ModelKind, Stage, StageGroup

if TYPE_CHECKING:
    from deployments.ranks import RankGroup
    from deployments.tenancy import Tenancy

logger = logging.getLogger("ray.serve")


class StageHost(StageServer):
    """Holds one group of a model's stages, in a Serve replica or in a job's actor."""

    def __init__(self, kind: ModelKind, group: StageGroup, gpu_memory: float, *middleware: Middleware) -> None:
        super().__init__(self._exit_if_broken, *middleware)
        self._ranks: RankGroup | None = None

        def load() -> LoadedStages:
            loaded = self._load(kind, group, gpu_memory)
            if gpu_memory:
                shorten_python_pauses()
            return loaded

        self._loaded = Loaded(kind.model.name, load)

    def find_stage(self, model: str, name: str) -> Stage:
        return self._loaded.get().stages[name]

    async def load_failure(self) -> str:
        """It is empty if the stages have loaded."""
        return self._loaded.failure

    def _load(self, kind: ModelKind, group: StageGroup, gpu_memory: float) -> LoadedStages:
        loaded, self._ranks = load_stages(kind, group, gpu_memory)
        return loaded

    async def _exit_if_broken(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        """Health checks would take ten seconds to notice a broken stage, and retried calls would keep coming here."""
        try:
            async with aclosing(send(call)) as replies:
                async for reply in replies:
                    yield reply
        except MediaLost:
            raise
        except Interrupted as error:
            logger.error("Ending this replica: %s", error.message)
            if self._loaded.get().has_child_processes:
                self._loaded.get().close()
            os._exit(1)


class ModelReplica(StageHost):
    """With `sharing`, it shares `gpu_memory` with other replicas, and its calls wait while it sleeps."""

    def __init__(self, kind: ModelKind, group: StageGroup, gpu_memory: float, sharing: Sharing | None = None) -> None:
        self._model = kind.model.name
        self._sharing = sharing
        self._tenancy: Tenancy | None = None
        self._meter = Meter(self._model, self._stats)
        super().__init__(kind, group, gpu_memory, self._meter, *([self._in_turn] if sharing else []))

    def _load(self, kind: ModelKind, group: StageGroup, gpu_memory: float) -> LoadedStages:
        if not self._sharing:
            return super()._load(kind, group, gpu_memory)
        loaded, self._tenancy = load_sharing(kind, group, gpu_memory, self._sharing)
        return loaded

    def _in_turn(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        return self._tenancy.gate(send, call) if self._tenancy else send(call)

    async def report(self) -> Report:
        if not self._loaded.value:
            return Report({self._model: self._loaded.failure})
        stages = self._stats().values()
        counts = {key: count for stage in stages for key, count in stage.items()}
        counts |= {"queued_ms": sum(stage["queued_ms"] for stage in stages), "work_ms": sum(map(work_ms, stages))}
        return Report({}, counts, self._loaded.value.runtime_info)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._meter.sample()
        if self._tenancy:
            stats |= {"evicted": int(self._tenancy.is_evicted), "gpu_idle_seconds": self._tenancy.gpu_idle_seconds}
        return stats

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        self._meter.publish()
        for stage in self._stages.values():
            stage.check_health()
        if self._tenancy:
            self._tenancy.check_health()
        if self._ranks:
            await asyncio.to_thread(self._ranks.check_health)

    def __del__(self) -> None:
        if self._loaded.value:
            self._loaded.value.close()

    @property
    def _stages(self) -> Mapping[str, Stage]:
        """Empty after a failed load."""
        return self._loaded.value.stages if self._loaded.value else {}

    def _stats(self) -> dict[str, dict[str, int]]:
        """The replica's memory is counted with its last stage."""
        stats = {name: stage.stats() for name, stage in self._stages.items()}
        if self._tenancy and stats:
            last = list(stats)[-1]
            stats[last] = stats[last] | self._tenancy.stats()
        return stats
