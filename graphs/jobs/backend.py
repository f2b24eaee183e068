"""The stage client's back end for Ray Data."""

from deployments.stages import load_stages
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import ModelKind, StageGroup, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.media.pages.source import PageSource
from triptych.settings import Limits


class RayDataBackend(LocalBackend):
    """Holds the stages of one actor. There is no cache stage, and a `Ref` holds its value, which moves with the row."""

    def __init__(self, kind: ModelKind, limits: Limits) -> None:
        super().__init__({})
        self._kind = kind
        self._limits = limits

    def load_processor(self, threads: int = 1) -> None:
        processor = self._kind.load_processor(self._limits, PageSource(self._limits, processes=1))
        self.stages = {**self.stages, MEDIA: MediaStage(processor, MediaThreads(threads))}

    def load_group(self, group: StageGroup, gpu_memory: float) -> None:
        # The actors of further ranks live only as long as something refers to them.
        loaded, self._ranks = load_stages(self._kind, group, gpu_memory)
        self.stages = {**self.stages, **loaded.stages}

    def context(self) -> TaskContext:
        """The client has no middleware, because Ray Data retries the rows of a dead actor, and no request is live."""
        return TaskContext(self._kind.model, StageClient(self), self._limits)
