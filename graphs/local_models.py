"""Models that a command or an actor loads into its own process, with no Ray."""

import gc
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from triptych.chat.task import ChatTask
from triptych.documents.whole.annotations import Annotator
from triptych.documents.whole.builder import Exports
from triptych.errors import BadRequest, JobError, LoadError
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, LoadedStages, ModelKind, Stage, Task, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import Limits

T = TypeVar("T", bound=Task)

# The share of a GPU's memory that one model's stages take. A parser and a chat model fit together.
_GPU_MEMORY = 0.4


def local_context(kind: ModelKind, limits: Limits, pages: PageSource, stages: Mapping[str, Stage]) -> TaskContext:
    try:
        media = MediaStage(kind.load_processor(limits, pages), MediaThreads(stage_threads()))
    except LoadError as error:
        raise JobError(f"the model cannot be loaded: {error}") from None
    return TaskContext(kind.model, StageClient(LocalBackend({MEDIA: media, **stages})), limits)


def load_task(
    kind: ModelKind, task_type: type[T], limits: Limits, pages: PageSource, purpose: str, held: AsyncExitStack
) -> T:
    """A remote model's connections are closed when `held` ends, which must be in the loop that ran the task."""
    loaded = _load_stages(kind, purpose)
    held.push_async_callback(disconnect, kind, loaded)
    return _task_of(kind, task_type, local_context(kind, limits, pages, loaded.stages))


@asynccontextmanager
async def loaded_task(
    kind: ModelKind, task_type: type[T], limits: Limits, pages: PageSource, purpose: str
) -> AsyncIterator[T]:
    """Like `load_task`, but the model's memory is freed afterwards, so that another model can have it."""
    import torch

    loaded = _load_stages(kind, purpose)
    context = local_context(kind, limits, pages, loaded.stages)
    try:
        yield _task_of(kind, task_type, context)
    finally:
        loaded.close()
        await disconnect(kind, loaded)
        # The caller may still hold the task.
        assert isinstance(context.client.backend, LocalBackend)
        context.client.backend.stages = {}
        del loaded
        gc.collect()
        torch.cuda.empty_cache()


async def disconnect(kind: ModelKind, loaded: LoadedStages) -> None:
    if kind.model.settings.is_remote:
        from triptych.chat.remote.decoder import RemoteDecoder

        await cast(RemoteDecoder, loaded.stages["decoder"]).engine.close()


def _load_stages(kind: ModelKind, purpose: str) -> LoadedStages:
    from triptych.runtime.devices.device import finds_gpu

    print(f"Loading {kind.model.settings.source}, {purpose}", file=sys.stderr)
    names = tuple(stage for group in kind.groups for stage in group.stages)
    try:
        return kind.load_stages(names, Hardware(_GPU_MEMORY * finds_gpu(), Path(tempfile.gettempdir())))
    except LoadError as error:
        raise JobError(f"the model cannot be loaded: {error}") from None


def _task_of(kind: ModelKind, task_type: type[T], context: TaskContext) -> T:
    task = next((task for task in kind.tasks(context) if isinstance(task, task_type)), None)
    if task is None:
        raise JobError(f"'{kind.model.name}' {task_type.refusal}")
    return task


class LocalAnnotator:
    """Calling it gives the `Annotator`. The chat model is looked up and loaded only when it is first needed."""

    def __init__(self, config: str | Path | None, exports: Exports, limits: Limits) -> None:
        self._config = config
        self._exports = exports
        self._limits = limits
        self._held = AsyncExitStack()

    def __call__(self) -> Annotator:
        return self._loaded

    async def aclose(self) -> None:
        await self._held.aclose()

    async def check(self) -> None:
        """Refuses a model or a schema that would fail every document. It loads no weights."""
        if not self._exports.annotates:
            return
        kind, adapter = self._model
        context = local_context(kind, self._limits, PageSource(self._limits, 1), {})
        annotator = Annotator(_task_of(kind, ChatTask, context), adapter)
        try:
            for schema in (self._exports.schema, self._exports.figure_schema):
                await annotator.check(schema)
        except BadRequest as error:
            raise JobError(error.message) from None

    @cached_property
    def _model(self) -> tuple[ModelKind, str | None]:
        from graphs.jobs.job import annotation_model

        return annotation_model(self._config, self._exports.annotation_model, self._exports.annotates_figures)

    @cached_property
    def _loaded(self) -> Annotator:
        kind, adapter = self._model
        pages = PageSource(self._limits, 1)
        return Annotator(load_task(kind, ChatTask, self._limits, pages, "for the annotations", self._held), adapter)
