"""The parse task: a document in, its pages out, in order. Many pages are in its stages at once."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from triptych.documents.page import Page
from triptych.errors import BadRequest, TriptychError, invalid
from triptych.media.fetch import Fetcher
from triptych.model import Model
from triptych.settings import Limits
from triptych.tasks.expected import Expected
from triptych.tasks.stages import Stages
from triptych.timing import Timing
from triptych.types import Document, FileUrl, PageFacts, PageOf, PageOptions, Reading

logger = logging.getLogger(__name__)

# The model's mean probability for the words that it wrote.
# Above the first, the page was upright; below the second, it was not.
_SURE, _GUESSING = 0.9, 0.7


class Parse:
    """All of a model's documents share its room: for pages whose pixels are held, and for pages in any stage."""

    def __init__(
        self, model: Model, stages: Stages, limits: Limits, drawn: int, in_stages: int, expected: Expected | None = None
    ) -> None:
        self._model, self._stages, self._limits, self._expected = model, stages, limits, expected or Expected()
        self._drawn, self._in_stages = asyncio.Semaphore(drawn), asyncio.Semaphore(in_stages)
        self._most_unsent = 2 * in_stages

    async def open(
        self, file: FileUrl, password: str | None, wanted: Sequence[range] | None
    ) -> tuple[Document, list[int]]:
        """The document, and the numbers of the pages to parse."""
        if not self._model.has_decoder:
            raise BadRequest(f"'{self._model.name}' does not parse pages.", "unsupported_model").at("model")
        try:
            data = await Fetcher(self._limits).fetch(file.url)
            with self._expected(encoder=1, decoder=1):
                document, count = await self._stages.open(data, password, to_parse=True)
        except BadRequest as error:
            raise (error if error.param else error.at(file.param)) from None
        if wanted and (last := max(pages[-1] for pages in wanted)) >= count:
            raise invalid("pages", f"there is no page {last}; this document's are 0 to {count - 1}")
        return document, sorted(set().union(*set(wanted or [range(count)])))

    async def run(
        self, document: Document, pages: list[int], options: PageOptions, timing: Timing
    ) -> AsyncGenerator[Page, None]:
        """Closing the generator stops the work. A fault in one page fails only that page."""
        started: asyncio.Queue[asyncio.Task[Page]] = asyncio.Queue()
        unsent = asyncio.Semaphore(self._most_unsent)

        async def feed() -> None:
            # A document waits in line with one page at a time, so a short one never waits for all of a long one.
            for index in pages:
                await unsent.acquire()
                leave = await _enter(self._in_stages)
                try:
                    encoded = await _enter(self._drawn)
                except asyncio.CancelledError:
                    leave()
                    raise
                task = asyncio.create_task(self._page(PageOf(document, index, 0), options, timing, encoded))
                task.add_done_callback(leave)
                task.add_done_callback(encoded)
                started.put_nowait(task)

        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(feed())]
        try:
            for _ in pages:
                yield await (await started.get())
                unsent.release()
        finally:
            tasks += [started.get_nowait() for _ in range(started.qsize())]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _page(self, page: PageOf, options: PageOptions, timing: Timing, encoded: Callable[[], None]) -> Page:
        try:
            with self._expected(decoder=1):
                facts, reading = await self._read(page, options, timing, encoded)
            if reading is None:
                return blank_page(page.index, facts)
            facts, reading = await upright(facts, reading, partial(self._read_again, page, options, timing))
            with timing.stage("media"):
                return await self._stages.lay_out(page, facts, reading, options)
        except BadRequest as error:
            return Page(page.index, "failed", error=error.message)
        except TriptychError:
            raise  # A stage is down, which is no fault of the page.
        except Exception:
            logger.exception("A page failed")
            return Page(page.index, "failed", error="The server failed on this page; see its log.")

    async def _read_again(
        self, page: PageOf, options: PageOptions, timing: Timing, attempt: int
    ) -> tuple[PageFacts, Reading]:
        encoded = await _enter(self._drawn)
        try:
            facts, reading = await self._read(replace(page, attempt=attempt), options, timing, encoded)
        finally:
            encoded()
        assert reading
        return facts, reading

    async def _read(
        self, page: PageOf, options: PageOptions, timing: Timing, encoded: Callable[[], None]
    ) -> tuple[PageFacts, Reading | None]:
        """A blank page is not read."""
        blob = self._model.blob(page, "high", options.adapter)
        with timing.stage("media"), self._expected(encoder=1):
            medium, embeddings = await self._stages.describe(blob)
        assert medium.page
        if medium.page.blank:
            return medium.page, None
        with timing.stage("encoder"):
            embeddings = await self._stages.embed(blob) if embeddings is None else embeddings
        encoded()
        with timing.stage("decoder"):
            return medium.page, await self._stages.read(medium, embeddings, options)


def blank_page(index: int, facts: PageFacts) -> Page:
    return Page(index, "missing_fonts" if facts.missing_fonts else "blank", replace(facts, text=""))


async def upright(
    facts: PageFacts, reading: Reading, read: Callable[[int], Awaitable[tuple[PageFacts, Reading]]]
) -> tuple[PageFacts, Reading]:
    """Reads the page at its other likely turns, by their number, until the model is sure of one."""
    readings = [(facts, reading)]
    while reading.confidence < _SURE or reading.end == "repeated":
        if len(readings) == len(facts.turns):
            # Sure of none. A long wrong reading must not win, so it is the likeliest turn, or else none.
            plausible = readings[0][1].confidence > _GUESSING
            return readings[0] if plausible else next(r for r in readings if r[0].turn == 0)
        facts, reading = await read(len(readings))
        readings.append((facts, reading))
    return facts, reading


async def _enter(room: asyncio.Semaphore) -> Callable[..., None]:
    """Returns a function that leaves the room. Only its first call counts."""
    await room.acquire()
    inside = ExitStack()
    inside.callback(room.release)
    return lambda *_: inside.close()
