"""Ray Data's actors. Each holds the same stages as a Serve replica would, and runs the job's steps for them.

The column `WORK` of a table has each row's pickled `Work`. All other columns pass through.
"""

import asyncio
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import ray

from graphs.jobs.backend import RayDataBackend
from triptych.documents import office
from triptych.documents.job import file_name
from triptych.errors import BadRequest, JobError, load_failure
from triptych.graph.kind import StageGroup
from triptych.graph.media_stage import MEDIA
from triptych.jobs.crashes import CrashLog
from triptych.jobs.items import Item, read_item
from triptych.jobs.job import Job
from triptych.jobs.work import BoundStep, ProbedStep, Work, run_step
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads

WORK = "_triptych_work"
_PAGES_PER_TABLE = 256


def read_work(table: pa.Table) -> list[Work]:
    return [pickle.loads(value.as_buffer()) for value in table[WORK]]


def with_work(table: pa.Table, rows: Iterable[Work]) -> pa.Table:
    if WORK in table.column_names:
        table = table.drop_columns([WORK])
    return table.append_column(WORK, pa.array([pickle.dumps(work, 5) for work in rows], pa.large_binary()))


def crash_log(holds_model: bool = False) -> CrashLog:
    """A restarted actor keeps its id, and so finds its log. One that moves to another node blames no row."""
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir(), context.get_session_name())
    return CrashLog(session / "triptych" / str(context.get_actor_id()), holds_model)


class SplitPages:
    """Replaces a document's row with a row for each page that is not done yet."""

    def __init__(self, job: Job) -> None:
        self._limits = job.limits
        self._pages = PageSource(job.limits, processes=1)
        self._crashes = crash_log()
        self._loop = asyncio.new_event_loop()

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        self._crashes.check()
        for row, work in enumerate(read_work(table)):
            item: Item = work.payload
            counted = self._loop.run_until_complete(run_step(MEDIA, work, self._count_pages))
            count = item.pages or counted.fields.get("pages")
            if not count:
                yield with_work(table.take([row]), [counted])
                continue
            # If a half-done document can no longer be read, each of its remaining pages fails with that error.
            payload = replace(item, done_pages=frozenset()) if counted.payload else None
            pages = [page for page in range(count) if page not in item.done_pages]
            # If the item holds the document's bytes, each page's row has a copy, so its tables must be short.
            size = 1 if item.data else _PAGES_PER_TABLE
            for start in range(0, len(pages), size):
                fields = [counted.fields | {"page": page, "pages": count} for page in pages[start : start + size]]
                yield with_work(table.take([row] * len(fields)), (Work(work.key, payload, each) for each in fields))

    async def _count_pages(self, work: Work) -> Work:
        item: Item = work.payload
        document = work.document(await read_item(item, self._limits), file_name(item))
        async with self._crashes.watching(work.key):
            count = office.count_pages(self._pages, document)
            if not count:
                raise BadRequest("the document has no pages.")
            if item.pages not in (None, count):
                raise BadRequest("the document has changed since its first pages were read.")
            return replace(work, fields={"pages": count})


class _StepActor(ABC):
    """Works on several blocks of rows at once, so that its stages' batches fill across blocks."""

    def __init__(self, job: Job, holds_model: bool) -> None:
        self._job = job
        self._crashes = crash_log(holds_model)
        self._backend = RayDataBackend(job.kind, job.limits)
        self._context = self._backend.context()
        self._load_failure = ""
        try:
            self._crashes.check()
            # Loading runs in a thread of its own, whose OpenMP threads end with it.
            with ThreadPoolExecutor(1) as loading:
                self._steps = loading.submit(self._load).result()
        except (BadRequest, JobError) as error:
            self._load_failure = str(error)
        except Exception as error:
            self._load_failure = load_failure(job.kind.model.name, error).message

    @abstractmethod
    def _load(self) -> dict[str, BoundStep]:
        """Loads the actor's stages, and returns their steps in order."""

    async def __call__(self, table: pa.Table) -> pa.Table:
        # An error that is raised here, unlike one in the constructor, reaches the driver with its message.
        if self._load_failure:
            raise JobError(self._load_failure)
        return with_work(table, await asyncio.gather(*map(self._run_steps, read_work(table))))

    async def _run_steps(self, work: Work) -> Work:
        for stage, step in self._steps.items():
            work = await run_step(stage, work, step)
        return work

    async def _watched(self, step: BoundStep, work: Work) -> Work:
        async with self._crashes.watching(f"{work.key}\n{work.fields.get('page')}"):
            return await step(work)


class MediaActor(_StepActor):
    """Reads many files at once, and preprocesses one at a time."""

    def __init__(self, job: Job) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._last_key: str | None = None
        self._last_read: asyncio.Future[bytes]
        super().__init__(job, holds_model=False)

    def _load(self) -> dict[str, BoundStep]:
        if self._job.kind.groups:
            import torch

            torch.set_num_threads(1)
        self._backend.load_processor()
        asyncio.run(self._job.check(self._context))
        return {MEDIA: self._preprocess}

    async def _preprocess(self, work: Work) -> Work:
        # A document's pages arrive one after another, and share one read.
        if work.key != self._last_key:
            self._last_key = work.key
            self._last_read = asyncio.ensure_future(read_item(work.payload, self._job.limits))
        data = await self._last_read
        async with self._one_at_a_time:
            return await self._watched(partial(self._job.preprocess, self._context, data=data), work)


class ModelActor(_StepActor):
    """Holds one group of the model's stages."""

    def __init__(self, job: Job, group: StageGroup, gpu_memory: float) -> None:
        self._group = group
        self._gpu_memory = gpu_memory
        super().__init__(job, holds_model=True)

    def _load(self) -> dict[str, BoundStep]:
        self._backend.load_group(self._group, self._gpu_memory)
        if self._job.calls_media(self._group):
            self._backend.load_processor(stage_threads())
        return {
            stage: partial(self._watched, ProbedStep(partial(self._job.steps[stage], self._context)))
            for stage in self._group.stages
        }
