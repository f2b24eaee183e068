"""`triptych parse` without an output folder: it prints Markdown from this process, with no Ray.

The model is looked up and loaded only when a page needs it, so a text PDF needs neither torch nor the network.
"""

import asyncio
import sys
import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from triptych.chat.media import share_document
from triptych.documents.no_model import NoModel
from triptych.documents.task import ParseTask
from triptych.documents.types import PageOptions
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.errors import BadRequest, JobError, LoadError, TriptychError
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, ModelKind, Stage, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.jobs.items import Item, is_url, read_item
from triptych.jobs.storage import to_uri
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import JOB_LIMITS, Limits
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document, PageRef

# The share of a GPU's memory that the model's stages take.
_GPU_MEMORY = 0.4


def print_markdown(paths: Sequence[str], config: Path | None, model: str | None, options: PageOptions) -> bool:
    """Each page that is not read whole is named on stderr. Returns whether every page was read."""
    return asyncio.run(_Printer(config, model, options).print_all(paths))


class _Printer:
    def __init__(self, config: Path | None, model: str | None, options: PageOptions) -> None:
        self._config = config
        self._model = model
        self._options = options
        self._limits = Limits.model_validate(JOB_LIMITS)
        if config:
            from graphs.jobs.job import read_config

            self._limits = read_config(config).limits
        self._pages = PageSource(self._limits, stage_threads())
        self._layer = self._context(NoModel(), {})
        self._separator = ""

    async def print_all(self, paths: Sequence[str]) -> bool:
        succeeded = True
        for path in paths:
            if Path(path).is_dir():  # noqa: ASYNC240 (nothing else runs yet)
                raise JobError(f"{path} is a folder. Give --output to parse all that it holds")
            try:
                async with aclosing(self._parse(path)) as pages:
                    async for page in pages:
                        self._print(path, page)
                        succeeded &= page.status != "failed"
            except BadRequest as error:
                print(f"Error: {path}: {error.message}", file=sys.stderr)
                succeeded = False
            except TriptychError as error:
                raise JobError(error.message) from None
        return succeeded

    async def _parse(self, path: str) -> AsyncGenerator[Page, None]:
        data = await read_item(Item(path if is_url(path) else to_uri(path)), self._limits)
        document = await share_document(self._layer, data)
        count = self._pages.count(Document(document.digest, len(data), data))
        task = ParseTask(self._layer, 1, 1)
        for index in range(count):
            try:
                page = await task.plan(PageRef(document, index), self._options)
            except BadRequest as error:
                page = Page(index, "failed", error=error.message)
            if isinstance(page, Page):
                yield page
                continue
            # All the remaining pages go together, so that what the model must read of them is batched.
            model_task, options = self._loaded
            async with aclosing(model_task.run(document, range(index, count), options, Timing())) as pages:
                async for page in pages:
                    yield page
            return

    def _print(self, path: str, page: Page) -> None:
        if markdown := PageWriter(WriterOptions()).write(page)["markdown"]:
            sys.stdout.buffer.write(f"{self._separator}{markdown}\n".encode())
            sys.stdout.buffer.flush()
            self._separator = "\n"
        if page.status not in ("ok", "blank"):
            print(f"{path}, page {page.index}: {page.error or page.status}", file=sys.stderr)

    @cached_property
    def _loaded(self) -> tuple[ParseTask, PageOptions]:
        from graphs.jobs.job import parse_job
        from triptych.runtime.devices.device import finds_gpu

        job = parse_job(self._config, self._model, self._options.max_tokens, self._options.mode).job
        kind = job.kind
        print(f"Loading {kind.model.settings.source}, which some pages need", file=sys.stderr)
        names = tuple(stage for group in kind.groups for stage in group.stages)
        hardware = Hardware(_GPU_MEMORY * finds_gpu(), Path(tempfile.gettempdir()))
        try:
            context = self._context(kind, dict(kind.load_stages(names, hardware).stages))
        except LoadError as error:
            raise JobError(f"the model cannot be loaded: {error}") from None
        tasks = [task for task in kind.tasks(context) if isinstance(task, ParseTask)]
        if not tasks:
            raise JobError(f"'{kind.model.name}' {ParseTask.refusal}")
        return tasks[0], replace(self._options, adapter=job.adapter)

    def _context(self, kind: ModelKind, stages: dict[str, Stage]) -> TaskContext:
        media = MediaStage(kind.load_processor(self._limits, self._pages), MediaThreads(stage_threads()))
        return TaskContext(kind.model, StageClient(LocalBackend({MEDIA: media, **stages})), self._limits)
