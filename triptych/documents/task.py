"""The parse task: a document in, its pages out, in order. Many pages are in the stages at once."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from triptych.chat.media import DecodedMedia, all_at_once, decode_media, encode_media, share_document
from triptych.documents import office
from triptych.documents.calls import CheckParser, LayOutPage, MakeSearchablePdf, OpenDocument, PlanPage, ReadPage
from triptych.documents.layout_model.guide import can_be_guided, guided
from triptych.documents.searchable import scanned_text
from triptych.documents.types import PageOptions, PagePlan, ParserOutput, Reading
from triptych.documents.views import find_detections, render_view
from triptych.errors import BadRequest, TriptychError, invalid
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.media.fetch import Fetcher
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document, Embeddings, FileUrl, MediaInfo, PageRef

logger = logging.getLogger(__name__)

# The model's mean probability for the words that it wrote. A confident reading ends the search for the page's rotation.
# A plausible one is kept if no other is confident.
_CONFIDENT = 0.9
_PLAUSIBLE = 0.7


@dataclass(frozen=True)
class Run:
    """One request. Its pages queue for the model one at a time, so a short document never waits behind a long one."""

    options: PageOptions
    timing: Timing
    planning: asyncio.Semaphore
    waiting: asyncio.Lock = field(default_factory=asyncio.Lock)


class ParseTask:
    """A route runs a page's steps in a row, with `run`. A job runs each in the actor that holds its stage.

    All of a model's documents share two bounds, so memory does not grow with a document: `max_rendered` on the pages
    and crops whose pixels are held, and `max_in_flight` on those in any stage. A page that needs no model
    waits for neither.
    """

    refusal: ClassVar[str] = "does not parse pages"

    def __init__(self, context: TaskContext, max_rendered: int, max_in_flight: int, has_layout: bool = False) -> None:
        self._context = context
        self._has_layout = has_layout
        self._client = context.client
        self._rendered = asyncio.Semaphore(max_rendered)
        self._in_flight = asyncio.Semaphore(max_in_flight)
        self._max_planning = max_rendered
        self._max_unsent = 2 * max_in_flight

    async def check(self) -> None:
        """Refuses a model that is of a parser's family, but only chats."""
        await self._client.call(CheckParser())

    async def open(
        self, file: FileUrl, password: str | None, wanted: Sequence[range] | None, name: str = "", as_pdf: bool = False
    ) -> tuple[Document, list[int]]:
        """The document, and the numbers of the pages to parse. With `as_pdf`, a searchable PDF will be made of it."""
        try:
            data = await Fetcher(self._context.limits).fetch(file.url)
            async with self._context.input_slot:
                await self.check()
                document = await share_document(self._context, data, password)
                document = replace(document, name=office.name_of(file.url, name) if isinstance(file.url, str) else name)
                count, is_office = await self._client.call(OpenDocument(document))
            if as_pdf and is_office:
                raise BadRequest("only a PDF or an image can be made a searchable PDF.", "unsupported_document")
        except BadRequest as error:
            raise (error if error.param else error.at(file.param)) from None
        if wanted and (last := max(pages[-1] for pages in wanted)) >= count:
            raise invalid("pages", f"there is no page {last}; this document's are 0 to {count - 1}")
        return document, sorted(set().union(*set(wanted or [range(count)])))

    async def run(
        self, document: Document, pages: Sequence[int], options: PageOptions, timing: Timing
    ) -> AsyncGenerator[Page, None]:
        """Closing the generator stops the work. A fault in one page fails only that page."""
        run = Run(options, timing, asyncio.Semaphore(self._max_planning))
        started: asyncio.Queue[asyncio.Task[Page]] = asyncio.Queue()
        unsent = asyncio.Semaphore(self._max_unsent)

        async def start_pages() -> None:
            for index in pages:
                await unsent.acquire()
                started.put_nowait(asyncio.create_task(self._parse(PageRef(document, index), run)))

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

    async def plan(self, page: PageRef, options: PageOptions) -> Page | PagePlan:
        """A page that needs no model is finished by this one step."""
        async with self._context.input_slot:
            return await self._client.call(PlanPage(page, options, self._has_layout))

    async def render_for_layout(self, page: PageRef, plan: PagePlan) -> Ref[bytes] | None:
        """The page's image, if the `layout` stage is to correct its plan."""
        if not self._has_layout or not can_be_guided(plan):
            return None
        return (await render_view(self._context, page))[1]

    async def guide(self, plan: PagePlan, png: Ref[bytes]) -> PagePlan:
        assert plan.page_info
        detections, size = await find_detections(self._context, png, plan.page_info.rotation)
        return await asyncio.to_thread(guided, plan, detections, size)

    async def render(self, view: PageRef, options: PageOptions) -> DecodedMedia:
        """The result's `info.page` says whether it is blank or has parts, and which rotations may set it upright."""
        with self._context.pending.expect(encoder=1):
            return await decode_media(self._context, self._context.model.media_source(view, "high", options.adapter))

    async def encode(self, rendered: DecodedMedia) -> Ref[Embeddings]:
        return await encode_media(self._context, rendered)

    async def read(self, media_info: MediaInfo, embeddings: Ref[Embeddings], options: PageOptions) -> Reading:
        assert media_info.page
        return Reading(media_info.page, await self._client.call(ReadPage(media_info, embeddings, options)))

    async def lay_out(self, page: PageRef, plan: PagePlan, readings: Sequence[Reading], options: PageOptions) -> Page:
        return await self._client.call(LayOutPage(page, plan, tuple(readings), options))

    async def searchable_pdf(self, document: Document, pages: Iterable[Page]) -> bytes:
        """The document as a PDF, with what the model read of `pages` as invisible text."""
        texts = await asyncio.to_thread(lambda: [scanned_text(page) for page in pages])
        async with self._context.input_slot:
            return await self._client.call(MakeSearchablePdf(document, texts))

    async def _parse(self, page: PageRef, run: Run) -> Page:
        try:
            async with run.planning:
                with run.timing.stage("media"):
                    plan = await self.plan(page, run.options)
                    if isinstance(plan, Page):
                        return plan
                    png = await self.render_for_layout(page, plan)
                if png:
                    with run.timing.stage("layout"):
                        plan = await self.guide(plan, png)
                    # The image is not held while the model reads.
                    del png
            readings = await self._read_views(views(page, plan), run)
            with run.timing.stage("media"):
                return await self.lay_out(page, plan, readings, run.options)
        except BadRequest as error:
            return Page(page.index, "failed", error=error.message)
        except TriptychError:
            raise  # A stage is down, which is no fault of the page.
        except Exception:
            logger.exception("A page failed")
            return Page(page.index, "failed", error="The server failed on this page; see its log.")

    async def _read_views(self, pending: Sequence[PageRef], run: Run) -> list[Reading]:
        """A page that turns out to have parts is followed by their readings."""
        readings = await all_at_once([self._read_view(view, run) for view in pending])
        parts = [
            replace(view, crop=part)
            for view, each in zip(pending, readings, strict=True)
            for part in each.page_info.parts
        ]
        return readings + await self._read_views(parts, run) if parts else readings

    async def _read_view(self, view: PageRef, run: Run) -> Reading:
        options = run.options

        async def read_rotation(attempt: int) -> Reading:
            release = await _acquire(self._rendered) if attempt else release_pixels
            try:
                with run.timing.stage("media"):
                    rendered = await self.render(replace(view, attempt=attempt), options) if attempt else first
                with run.timing.stage("encoder"):
                    embeddings = await self.encode(rendered)
            finally:
                release()
            with run.timing.stage("decoder"):
                return await self.read(rendered.info, embeddings, options)

        with ExitStack() as held:
            async with run.waiting:
                held.callback(await _acquire(self._in_flight))
                release_pixels = held.callback(await _acquire(self._rendered))
            with self._context.pending.expect(decoder=1):
                with run.timing.stage("media"):
                    first = await self.render(view, options)
                assert first.info.page
                return await read_upright(read_rotation) if first.info.tokens else Reading(first.info.page)


def views(page: PageRef, plan: PagePlan) -> list[PageRef]:
    """What the model must read of a page: all of it, or its crops."""
    crops = [None] if plan.is_scan else plan.crops.values()
    return [replace(page, attempt=0, crop=crop) for crop in crops]


async def read_upright(read: Callable[[int], Awaitable[Reading]]) -> Reading:
    """`read(n)` reads the page at its n-th likeliest rotation. They are tried until the model is confident of one."""
    readings: list[Reading] = []
    outputs: list[ParserOutput] = []
    while not readings or len(readings) < len(readings[0].page_info.rotations):
        reading = await read(len(readings))
        output = reading.output
        if not output:
            return reading
        # A model can be confident of a few words that it invents for a page which it cannot read.
        is_outdone = any(_is_plausible(other) and other.tokens > 2 * output.tokens for other in outputs)
        if output.confidence >= _CONFIDENT and output.end != "repeated" and not is_outdone:
            return reading
        outputs.append(output)
        readings.append(reading)
    # No rotation was confident. A page that lies on its side is still set upright, but none is turned over on a guess.
    likeliest = readings[0]
    if outputs[0].confidence > _PLAUSIBLE and likeliest.page_info.rotation != 2:
        return likeliest
    return next((reading for reading in readings if reading.page_info.rotation == 0), likeliest)


def _is_plausible(output: ParserOutput) -> bool:
    return output.confidence > _PLAUSIBLE and output.end != "repeated"


async def _acquire(semaphore: asyncio.Semaphore) -> Callable[[], None]:
    """Returns a function that releases it. Only that function's first call counts."""
    await semaphore.acquire()
    held = ExitStack()
    held.callback(semaphore.release)
    return held.close
