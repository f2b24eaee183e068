"""The parse task for a parser that is asked by chat."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from triptych.chat.media import DecodedMedia, all_at_once
from triptych.chat.task import ChatTask
from triptych.documents.dialects.calls import Cut, CutImages, ReadBlocks, Transcribe
from triptych.documents.dialects.dialect import ChatDialect, PageDialect, RegionDialect, Request
from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE
from triptych.documents.dialects.grammars.regions import read_regions
from triptych.documents.dialects.transcribe import mean_probability
from triptych.documents.layer.geometry import unrotate
from triptych.documents.layout_model.regions import Region
from triptych.documents.task import ParseTask, Run, read_upright
from triptych.documents.types import PageOptions, ParserFinishReason, ParserOutput, Reading
from triptych.documents.views import find_detections, render_view
from triptych.errors import BadRequest
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.text.dialect import BaseDialect
from triptych.timing import Timing
from triptych.types import Box, ChatOptions, Message, PageInfo, PageRef, Prompt

# A page has at least about this many regions, so fewer pages keep the decoders' batches full.
_REGIONS_PER_PAGE = 4


@dataclass(frozen=True)
class PageImage:
    """A page or a crop at one rotation. It has `regions` once the `layout` stage has seen it."""

    page_info: PageInfo
    png: Ref[bytes]
    regions: Sequence[Region] = ()


class ChatParseTask(ParseTask):
    """`max_in_flight` bounds both the pages and the chat requests that are in any stage."""

    def __init__(
        self, context: TaskContext, dialect: ChatDialect, max_rendered: int, max_in_flight: int, has_layout: bool
    ) -> None:
        max_pages = max_in_flight // _REGIONS_PER_PAGE if isinstance(dialect, RegionDialect) else max_in_flight
        super().__init__(context, max_rendered, max(max_pages, 1), has_layout)
        self._dialect = dialect
        self._chat = ChatTask(context)
        self._requests = asyncio.Semaphore(max_in_flight)
        self._encoding = asyncio.Semaphore(max_rendered)

    async def check(self) -> None:
        if self._dialect.fault:
            message = f"'{self._context.model.name}' cannot parse pages: {self._dialect.fault}."
            raise BadRequest(message, "unsupported_model").at("model")

    async def render_rotations(self, view: PageRef) -> list[PageImage]:
        """The view at each rotation that will be tried, the likeliest first."""
        first = PageImage(*await render_view(self._context, view))
        rotations = first.page_info.rotations
        attempts: Sequence[int] = range(len(rotations))
        if isinstance(self._dialect, PageDialect) and self._dialect.rotation_correction:
            attempts = [0]
        elif self._context.model.settings.is_remote:
            # Not every server gives the log probabilities that choose a rotation. No page is turned over on a guess.
            attempts = [rotations.index(0) if rotations[0] == 2 and 0 in rotations else 0]
        return [
            PageImage(*await render_view(self._context, replace(view, attempt=attempt))) if attempt else first
            for attempt in attempts
        ]

    async def with_regions(self, images: list[PageImage]) -> list[PageImage]:
        """Runs the `layout` stage on a view's rotations, if the dialect needs it."""
        select = self._dialect.select if isinstance(self._dialect, RegionDialect) else None
        if not select or not _has_regions(images[0]):
            return images
        found = await all_at_once([find_detections(self._context, image.png) for image in images])
        regions = await asyncio.to_thread(lambda: [select(*each) for each in found])
        return [replace(image, regions=each) for image, each in zip(images, regions, strict=True)]

    async def read_images(self, images: Sequence[PageImage], options: PageOptions, timing: Timing) -> Reading:
        """`images` are one view's rotations."""
        page_info = images[0].page_info
        if page_info.blank or page_info.parts:
            return Reading(page_info)
        # The model's confidence decides a doubtful rotation, and whether a picture's text is kept.
        if len(images) > 1 or (page_info.crop and not self._context.model.settings.is_remote):
            options = replace(options, with_confidence=True)

        async def read(attempt: int) -> Reading:
            if isinstance(self._dialect, RegionDialect):
                return await self._read_regions(self._dialect, images[attempt], options, timing)
            assert isinstance(self._dialect, PageDialect)
            return await self._read_whole(self._dialect, images[attempt], options, timing)

        return await read_upright(read) if len(images) > 1 else await read(0)

    async def _read_view(self, view: PageRef, run: Run) -> Reading:
        async with run.waiting:
            await self._in_flight.acquire()
        try:
            with self._context.pending.expect(decoder=1):
                with self._context.pending.expect(encoder=1):
                    async with self._rendered:
                        with run.timing.stage("media"):
                            images = await self.render_rotations(view)
                    if self._has_layout:
                        with run.timing.stage("layout"):
                            images = await self.with_regions(images)
                return await self.read_images(images, run.options, run.timing)
        finally:
            self._in_flight.release()

    async def _read_whole(
        self, dialect: PageDialect, image: PageImage, options: PageOptions, timing: Timing
    ) -> Reading:
        request = dialect.request
        cut = Cut(WHOLE_PAGE, 0, request.resize, 0 if image.page_info.crop else dialect.min_side)
        used = 0
        while True:
            with timing.stage("media"):
                [(png, size)] = await self._client.call(CutImages(image.png, (cut,)))
            output = await self._ask(request, png, options, timing, first_attempt=used)
            used += output.retries + 1
            correction = dialect.rotation_correction(output.text) if dialect.rotation_correction else 0
            if correction == 0 or used == len(request.attempts) or output.end != "ok":
                break
            cut = replace(cut, rotation=(cut.rotation + (correction or 0)) % 4)
        with timing.stage("media"):
            blocks = await self._client.call(ReadBlocks(partial(dialect.read, output.text, size)))
        return Reading(_rotated(image.page_info, cut.rotation), replace(output, retries=used - 1), tuple(blocks))

    async def _read_regions(
        self, dialect: RegionDialect, image: PageImage, options: PageOptions, timing: Timing
    ) -> Reading:
        regions = image.regions
        outputs = []
        if dialect.layout_pass and _has_regions(image):
            [output] = await self._ask_about(image, [(WHOLE_PAGE, 0, dialect.layout_pass.request)], options, timing)
            regions = await asyncio.to_thread(dialect.layout_pass.read, output.text)
            outputs.append(replace(output, scores=()))
        if not regions:
            # The image is not blank, so it is read as one region.
            regions = [Region("", "text" if _has_regions(image) else "formula", WHOLE_PAGE)]
        requests = {index: request for index, region in enumerate(regions) if (request := dialect.request_for(region))}
        parts = [(regions[index].box, regions[index].rotation, request) for index, request in requests.items()]
        answers = dict(zip(requests, await self._ask_about(image, parts, options, timing), strict=True))
        texts = [answers[index].text if index in answers else "" for index in range(len(regions))]
        with timing.stage("media"):
            blocks = await self._client.call(ReadBlocks(partial(read_regions, regions, texts)))
        return Reading(image.page_info, _joined([*outputs, *answers.values()]), tuple(blocks))

    async def _ask_about(
        self, image: PageImage, parts: Sequence[tuple[Box, int, Request]], options: PageOptions, timing: Timing
    ) -> list[ParserOutput]:
        """Each part has a box on the image, its rotation, and what is asked about it."""
        cuts = tuple(Cut(box, rotation, request.resize) for box, rotation, request in parts)
        with timing.stage("media"):
            pngs = await self._client.call(CutImages(image.png, cuts))
        pairs = zip(parts, pngs, strict=True)
        return await all_at_once([self._ask(request, png, options, timing) for (_, _, request), (png, _) in pairs])

    async def _ask(
        self, request: Request, png: bytes, options: PageOptions, timing: Timing, first_attempt: int = 0
    ) -> ParserOutput:
        attempts = tuple(self._attempt(each, seed, options) for seed, each in enumerate(request.attempts))
        syntax = BaseDialect(box=self._dialect.box, row_end=self._dialect.row_end, dpi=self._dialect.dpi)
        # An answer that reaches the caller's own limit would reach it again.
        retries_truncated = request.retries_truncated and not options.max_tokens
        async with self._requests:
            with self._context.pending.expect(decoder=1):
                async with self._encoding:
                    with timing.stage("media"):
                        prompt, media = await self._preprocess(request.messages(png), attempts[0])
                    with timing.stage("encoder"):
                        embeddings = await self._chat.encode(media)
                    # Without a cache stage, this holds the pixels.
                    del media
                with timing.stage("decoder"):
                    left = attempts[first_attempt:]
                    call = Transcribe(prompt, embeddings, left, retries_truncated, request.may_reason, syntax)
                    return await self._client.call(call)

    async def _preprocess(self, messages: list[Message], options: ChatOptions) -> tuple[Prompt, list[DecodedMedia]]:
        # The decoder shortens `max_tokens` to what the context leaves, so it is not checked here.
        options = replace(options, max_tokens=None)
        try:
            return await self._chat.preprocess(messages, options)
        except BadRequest as error:
            if error.param != "chat_template_kwargs.enable_thinking":
                raise
        # This model always thinks.
        return await self._chat.preprocess(messages, replace(options, thinking=None))

    def _attempt(self, vendors: ChatOptions, seed: int, options: PageOptions) -> ChatOptions:
        is_remote = self._context.model.settings.is_remote
        return replace(
            vendors,
            max_tokens=options.max_tokens or vendors.max_tokens,
            clips_to_context=True,
            # Not every server takes a seed, or a switch for thinking.
            seed=None if is_remote else seed,
            thinking=None if is_remote else vendors.thinking,
            ignore_eos=options.ignore_eos,
            logprobs=0 if options.with_confidence else None,
            adapter=options.adapter,
            background=options.background,
        )


def _has_regions(image: PageImage) -> bool:
    """A formula's crop is one region already."""
    page_info = image.page_info
    return not (page_info.blank or page_info.parts or (page_info.crop and page_info.crop.kind == "formula"))


def _rotated(page_info: PageInfo, turns: int) -> PageInfo:
    text_boxes = tuple(unrotate(box, -turns % 4) for box in page_info.text_boxes)
    return replace(page_info, rotation=(page_info.rotation + turns) % 4, text_boxes=text_boxes)


def _joined(outputs: list[ParserOutput]) -> ParserOutput:
    scores = tuple(score for output in outputs for score in output.scores)
    end: ParserFinishReason = next((output.end for output in outputs if output.end != "ok"), "ok")
    tokens = sum(output.tokens for output in outputs)
    retries = sum(output.retries for output in outputs)
    return ParserOutput("", end, tokens, retries, mean_probability(scores), scores)
