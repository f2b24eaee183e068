"""The parse task: a document in, its pages out, in order. Many pages are in the stages at once."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from triptych.chat.calls import CountPages
from triptych.chat.media import DecodedMedia, decode_media, encode_media, share_document
from triptych.documents.calls import LayOutPage, ReadPage
from triptych.errors import BadRequest, TriptychError, invalid
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.media.fetch import Fetcher
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document, Embeddings, FileUrl, MediaInfo, PageInfo, PageOptions, PageRef, ParserOutput

logger = logging.getLogger(__name__)

# A page as it was rendered at one rotation, and what the model wrote for it.
RotationResult = tuple[PageInfo, ParserOutput]

# The model's mean probability for the words that it wrote. Above the first, the page was upright. Below the second,
# it was not.
_CONFIDENT = 0.9
_PLAUSIBLE = 0.7


class ParseTask:
    """A route runs a page's steps in a row, with `run`. A job runs each in the actor that holds its stage.

    All of a model's documents share two bounds, so memory does not grow with a document: `max_rendered` on the pages
    whose pixels are held, and `max_in_flight` on the pages in any stage.
    """

    refusal: ClassVar[str] = "does not parse pages"

    def __init__(self, context: TaskContext, max_rendered: int, max_in_flight: int) -> None:
        self._context = context
        self._client = context.client
        self._rendered = asyncio.Semaphore(max_rendered)
        self._in_flight = asyncio.Semaphore(max_in_flight)
        self._max_unsent = 2 * max_in_flight

    async def open(
        self, file: FileUrl, password: str | None, wanted: Sequence[range] | None
    ) -> tuple[Document, list[int]]:
        """The document, and the numbers of the pages to parse."""
        try:
            data = await Fetcher(self._context.limits).fetch(file.url)
            with self._context.pending.expect(encoder=1, decoder=1):
                async with self._context.input_slot:
                    document = await share_document(self._context, data, password)
                    count = await self._client.call(CountPages(document, to_parse=True))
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
        unsent = asyncio.Semaphore(self._max_unsent)

        async def start_pages() -> None:
            # A document waits in line with one page at a time, so a short one never waits for all of a long one.
            for index in pages:
                await unsent.acquire()
                release_page = await _acquire(self._in_flight)
                try:
                    release_pixels = await _acquire(self._rendered)
                except asyncio.CancelledError:
                    release_page()
                    raise
                task = asyncio.create_task(self._parse(PageRef(document, index, 0), options, timing, release_pixels))
                task.add_done_callback(release_page)
                task.add_done_callback(release_pixels)
                started.put_nowait(task)

        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(start_pages())]
        try:
            for _ in pages:
                yield await (await started.get())
                unsent.release()
        finally:
            tasks += [started.get_nowait() for _ in range(started.qsize())]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def render(self, page: PageRef, options: PageOptions) -> DecodedMedia:
        """The result's `info.page` says whether the page is blank, and which rotations may set it upright."""
        with self._context.pending.expect(encoder=1):
            return await decode_media(self._context, self._context.model.media_source(page, "high", options.adapter))

    async def encode(self, rendered: DecodedMedia) -> Ref[Embeddings]:
        return await encode_media(self._context, rendered)

    async def read(self, media_info: MediaInfo, embeddings: Ref[Embeddings], options: PageOptions) -> RotationResult:
        assert media_info.page
        return media_info.page, await self._client.call(ReadPage(media_info, embeddings, options))

    async def lay_out(self, page: PageRef, result: RotationResult, options: PageOptions) -> Page:
        return await self._client.call(LayOutPage(page, *result, options))

    async def _parse(
        self, page: PageRef, options: PageOptions, timing: Timing, release_pixels: Callable[[], None]
    ) -> Page:
        async def read_rotation(attempt: int) -> RotationResult:
            release = await _acquire(self._rendered) if attempt else release_pixels
            try:
                with timing.stage("media"):
                    rendered = await self.render(replace(page, attempt=attempt), options) if attempt else first
                with timing.stage("encoder"):
                    embeddings = await self.encode(rendered)
            finally:
                release()
            with timing.stage("decoder"):
                return await self.read(rendered.info, embeddings, options)

        try:
            with self._context.pending.expect(decoder=1):
                with timing.stage("media"):
                    first = await self.render(page, options)
                assert first.info.page
                if first.info.page.blank:
                    return blank_page(page.index, first.info.page)
                result = await read_upright(read_rotation)
            with timing.stage("media"):
                return await self.lay_out(page, result, options)
        except BadRequest as error:
            return Page(page.index, "failed", error=error.message)
        except TriptychError:
            raise  # A stage is down, which is no fault of the page.
        except Exception:
            logger.exception("A page failed")
            return Page(page.index, "failed", error="The server failed on this page; see its log.")


def blank_page(index: int, page_info: PageInfo) -> Page:
    return Page(index, "missing_fonts" if page_info.missing_fonts else "blank", replace(page_info, text=""))


async def read_upright(read: Callable[[int], Awaitable[RotationResult]]) -> RotationResult:
    """`read(n)` reads the page at its n-th likeliest rotation. They are tried until the model is confident of one."""
    results: list[RotationResult] = []
    while not results or len(results) < len(results[0][0].rotations):
        page_info, output = await read(len(results))
        if output.confidence >= _CONFIDENT and output.end != "repeated":
            return page_info, output
        results.append((page_info, output))
    # No rotation was confident. Prefer the likeliest one over the longest output, and failing that the page as it is.
    if results[0][1].confidence > _PLAUSIBLE:
        return results[0]
    return next(result for result in results if result[0].rotation == 0)


async def _acquire(semaphore: asyncio.Semaphore) -> Callable[..., None]:
    """Returns a function that releases it. Only that function's first call counts."""
    await semaphore.acquire()
    held = ExitStack()
    held.callback(semaphore.release)
    return lambda *_: held.close()
