"""The media deployment, which holds every model's processor."""

from functools import partial
from typing import Any

from deployments.loading import Loaded, gc_paused
from deployments.meter import Meter
from deployments.report import Report
from deployments.server import StageServer
from triptych.graph.kind import ModelKind
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import Limits


class MediaReplica(StageServer):
    @gc_paused()
    def __init__(self, kinds: list[ModelKind], limits: Limits) -> None:
        import torch

        from triptych.media.pages.source import PageSource

        # Each thread works on an image of its own.
        torch.set_num_threads(1)
        self._threads = MediaThreads(stage_threads())
        self._meter = Meter("", lambda: {MEDIA: self._threads.stats()}, stage_threads())
        super().__init__(self._meter)
        pages = PageSource(limits, processes=stage_threads() + 1)
        self._processors = {
            kind.model.name: Loaded(kind.model.name, partial(self._load, kind, limits, pages)) for kind in kinds
        }

    def find_stage(self, model: str, name: str) -> MediaStage[object]:
        return self._processors[model].get()

    async def report(self) -> Report:
        failures = {name: loaded.failure for name, loaded in self._processors.items() if loaded.failure}
        return Report(failures, self._threads.stats())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._meter.sample()

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        self._meter.publish()

    def _load(self, kind: ModelKind, limits: Limits, pages: Any) -> MediaStage[object]:
        return MediaStage(kind.load_processor(limits, pages), self._threads)
