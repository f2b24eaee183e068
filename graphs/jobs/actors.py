"""Ray Data's actors. Each holds the same core objects as the Serve replica of its stage.

A table's column `WORK` has each row's pickled `Work`. All other columns pass through.
"""

import asyncio
import hashlib
import pickle
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from deployments.stages import load_stages
from graphs.jobs.job import Job
from triptych.errors import BadRequest, JobError, load_failure
from triptych.jobs.crashes import CrashLog
from triptych.jobs.items import Item, read_item
from triptych.jobs.work import Tested, Work, attempt
from triptych.media.pages.source import PageSource
from triptych.types import Document

WORK = "_triptych_work"


def works_of(table: pa.Table) -> list[Work]:
    return [pickle.loads(value.as_buffer()) for value in table[WORK]]


def with_works(table: pa.Table, works: Iterable[Work]) -> pa.Table:
    column = pa.array([pickle.dumps(work, 5) for work in works], pa.large_binary())
    return table.drop_columns([WORK] * (WORK in table.column_names)).append_column(WORK, column)


def _crash_log(fragile: bool = False) -> CrashLog:
    """An actor that is started again keeps its id. One that moves, because its machine has gone, blames no row."""
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir(), context.get_session_name())
    return CrashLog(session / "triptych" / str(context.get_actor_id()), fragile)


def _document(work: Work, data: bytes) -> Document:
    return Document(hashlib.sha256(work.key.encode(errors="replace")).hexdigest(), len(data), data)


class SplitPages:
    """A document's row becomes one for each page that is not done. They leave in parts, however many there are."""

    def __init__(self, job: Job) -> None:
        self._limits, self._pages, self._crashes = job.config.limits, PageSource(job.config.limits, 1), _crash_log()
        self._loop = asyncio.new_event_loop()

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        self._crashes.check()
        for row, work in enumerate(works_of(table)):
            item: Item = work.payload
            counted = self._loop.run_until_complete(attempt("media", work, self._count))
            if not (count := item.pages or counted.fields.get("pages")):
                yield with_works(table.take([row]), [counted])
                continue
            # If a document that was begun can no longer be read, each of its other pages fails.
            payload = counted.payload and replace(item, done=frozenset())
            pages, size = [page for page in range(count) if page not in item.done], 1 if item.data else 256
            for part in (pages[at : at + size] for at in range(0, len(pages), size)):
                works = (Work(work.key, payload, counted.fields | {"page": page, "pages": count}) for page in part)
                yield with_works(table.take([row] * len(part)), works)

    async def _count(self, work: Work) -> Work:
        document = _document(work, await read_item(work.payload, self._limits))
        async with self._crashes.watching(work.key):
            if not (pages := self._pages.count(document)):
                raise BadRequest("the document has no pages.")
            if work.payload.pages not in (None, pages):
                raise BadRequest("the document has changed since its first pages were read.")
            return replace(work, fields={"pages": pages})


class _Stage:
    """Several blocks are in it at once, so that its batches fill across them."""

    def __init__(self, job: Job, *arguments: Any) -> None:
        self._job, self._crashes, self._failure = job, _crash_log(isinstance(self, RunModel)), ""
        self._steps: list[tuple[str, Callable[[Work], Awaitable[Work]]]] = []
        try:
            self._crashes.check()
            # In a thread that ends, and so takes its OpenMP team with it.
            with ThreadPoolExecutor(1) as loading:
                loading.submit(self._load, *arguments).result()
        except (BadRequest, JobError) as error:
            self._failure = str(error)
        except Exception as error:
            self._failure = load_failure(job.steps.model.name, error).message

    def _load(self, *arguments: Any) -> None:
        raise NotImplementedError

    async def __call__(self, table: pa.Table) -> pa.Table:
        # Raised here, the cause reaches the driver as it is.
        if self._failure:
            raise JobError(self._failure)
        return with_works(table, await asyncio.gather(*map(self._run, works_of(table))))

    async def _run(self, work: Work) -> Work:
        for name, step in self._steps:
            work = await attempt(name, work, step)
        return work

    async def _watched(self, step: Callable[[Work], Awaitable[Work]], work: Work) -> Work:
        async with self._crashes.watching(f"{work.key}\n{work.fields.get('page')}"):
            return await step(work)


class Prepare(_Stage):
    """It reads many files at once, and decodes one at a time."""

    def _load(self, *_: Any) -> None:
        import torch

        from triptych.chat.processor import MediaProcessor

        torch.set_num_threads(1)
        limits = self._job.config.limits
        self._media = MediaProcessor(self._job.steps.model, limits, PageSource(limits, 1))
        self._job.steps.check(self._media)
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1, "prepare")
        self._last: tuple[str, asyncio.Future[bytes]] | None = None
        self._steps = [("media", self._prepare)]

    async def _prepare(self, work: Work) -> Work:
        # A document's pages come one after another, and share one read.
        if not self._last or self._last[0] != work.key:
            self._last = work.key, asyncio.ensure_future(read_item(work.payload, self._job.config.limits))
        data = await self._last[1]
        given: Any = data if self._job.task == "caption" else _document(work, data)

        def in_thread(work: Work) -> Awaitable[Work]:
            return asyncio.wrap_future(self._thread.submit(self._job.steps.prepare, self._media, work, given))

        async with self._turn:
            return await self._watched(in_thread, work)


class RunModel(_Stage):
    """The encoder, the decoder, or with `placement: together` both."""

    def _load(self, *arguments: Any) -> None:
        names: tuple[str, ...] = arguments[0]
        stages, _ = load_stages(self._job.steps.model, names, arguments[1])
        methods: dict[str, Any] = {"encoder": self._job.steps.encode, "decoder": self._job.steps.decode}
        self._steps = [(name, partial(self._watched, Tested(partial(methods[name], stages[name])))) for name in names]
