"""The parse task: a document in, its pages out, in order. Many pages are in its stages at once."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from triptych.errors import BadRequest, TriptychError, invalid
from triptych.graph.pending import PendingCalls
from triptych.graph.stages import Stages
from triptych.media.fetch import Fetcher
from triptych.models.model import Model
from triptych.settings import Limits
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document, FileUrl, PageInfo, PageOptions, PageRef, ParserOutput

logger = logging.getLogger(__name__)

# The model's mean probability for the words that it wrote.
# Above the first, the page was upright; below the second, it was not.
_SURE, _GUESSING = 0.9, 0.7


class ParseTask:
    """All of a model's documents share its room: for pages whose pixels are held, and for pages in any stage."""

    def __init__(
        self,
        model: Model,
        stages: Stages,
        limits: Limits,
        drawn: int,
        in_stages: int,
        expected: PendingCalls | None = None,
    ) -> None:
        self._model, self._stages, self._limits, self._expected = model, stages, limits, expected or PendingCalls()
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
                task = asyncio.create_task(self._page(PageRef(document, index, 0), options, timing, encoded))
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

    async def _page(self, page: PageRef, options: PageOptions, timing: Timing, encoded: Callable[[], None]) -> Page:
        try:
            with self._expected(decoder=1):
                page_info, output = await self._read(page, options, timing, encoded)
            if output is None:
                return blank_page(page.index, page_info)
            page_info, output = await upright(page_info, output, partial(self._read_again, page, options, timing))
            with timing.stage("media"):
                return await self._stages.lay_out(page, page_info, output, options)
        except BadRequest as error:
            return Page(page.index, "failed", error=error.message)
        except TriptychError:
            raise  # A stage is down, which is no fault of the page.
        except Exception:
            logger.exception("A page failed")
            return Page(page.index, "failed", error="The server failed on this page; see its log.")

    async def _read_again(
        self, page: PageRef, options: PageOptions, timing: Timing, attempt: int
    ) -> tuple[PageInfo, ParserOutput]:
        encoded = await _enter(self._drawn)
        try:
            page_info, output = await self._read(replace(page, attempt=attempt), options, timing, encoded)
        finally:
            encoded()
        assert output
        return page_info, output

    async def _read(
        self, page: PageRef, options: PageOptions, timing: Timing, encoded: Callable[[], None]
    ) -> tuple[PageInfo, ParserOutput | None]:
        """A blank page is not read."""
        source = self._model.media_source(page, "high", options.adapter)
        with timing.stage("media"), self._expected(encoder=1):
            media_info, embeddings = await self._stages.describe(source)
        assert media_info.page
        if media_info.page.blank:
            return media_info.page, None
        with timing.stage("encoder"):
            embeddings = await self._stages.embed(source) if embeddings is None else embeddings
        encoded()
        with timing.stage("decoder"):
            return media_info.page, await self._stages.read(media_info, embeddings, options)


def blank_page(index: int, page_info: PageInfo) -> Page:
    return Page(index, "missing_fonts" if page_info.missing_fonts else "blank", replace(page_info, text=""))


async def upright(
    page_info: PageInfo, output: ParserOutput, read: Callable[[int], Awaitable[tuple[PageInfo, ParserOutput]]]
) -> tuple[PageInfo, ParserOutput]:
    """Reads the page at its other likely turns, by their number, until the model is sure of one."""
    readings = [(page_info, output)]
    while output.confidence < _SURE or output.end == "repeated":
        if len(readings) == len(page_info.rotations):
            # Sure of none. A long wrong reading must not win, so it is the likeliest turn, or else none.
            plausible = readings[0][1].confidence > _GUESSING
            return readings[0] if plausible else next(r for r in readings if r[0].rotation == 0)
        page_info, output = await read(len(readings))
        readings.append((page_info, output))
    return page_info, output


async def _enter(room: asyncio.Semaphore) -> Callable[..., None]:
    """Returns a function that leaves the room. Only its first call counts."""
    await room.acquire()
    inside = ExitStack()
    inside.callback(room.release)
    return lambda *_: inside.close()
