"""The parse job: the parse task's steps, for one page in each row."""

import asyncio
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar

import pyarrow as pa
from PIL import Image

from triptych.chat.media import DecodedMedia, all_at_once
from triptych.documents import office
from triptych.documents.calls import RenderPage
from triptych.documents.dialects.task import ChatParseTask
from triptych.documents.kind import DocumentParser
from triptych.documents.layout import with_images
from triptych.documents.task import ParseTask, read_upright, views
from triptych.documents.types import Mode, PageOptions, PagePlan, Reading
from triptych.documents.views import LAYOUT
from triptych.documents.whole.figures import with_image_ids
from triptych.documents.whole.records import to_record
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.graph.calls import Ref
from triptych.graph.kind import StageGroup, TaskContext
from triptych.jobs.items import DOCUMENT_SUFFIXES, Item, is_url
from triptych.jobs.job import Job, Step, TextFiles
from triptych.jobs.work import Work
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Embeddings, MediaInfo, PageRef

# A page or a crop at each of its likely rotations. One that is blank, or has parts, has no embeddings.
_Encoded = list[tuple[MediaInfo, Ref[Embeddings] | None]]

FIGURES = TextFiles("images", "markdown", ".figures/")
OUTLINE = TextFiles("record", "outline", ".json")
CHUNKS = TextFiles("record", "chunks", ".jsonl")
ANNOTATION = TextFiles("record", "annotations", ".json")
SEARCHABLE_PDF = TextFiles("record", "searchable", ".pdf")

# The images that one actor prepares and encodes at once.
_MAX_ENCODING = 12


@dataclass(frozen=True)
class _Row:
    """A page between two steps. `renders` has each view's rotations, as the last step left them."""

    plan: PagePlan
    renders: list[Any]
    # The page as a JPEG for its figures, and as a PNG for the `layout` stage.
    image: bytes | None
    png: Ref[bytes] | None


@dataclass(frozen=True)
class ParseJob(Job):
    name = "parse"
    later_suffixes = frozenset({*office.SUFFIXES, *office.LEGACY_SUFFIXES})
    suffixes = DOCUMENT_SUFFIXES | later_suffixes
    columns: ClassVar = {
        "page": pa.int64(),
        "markdown": pa.string(),
        "pages": pa.int64(),
        "page_status": pa.string(),
        "blocks": pa.string(),
        "width": pa.int64(),
        "height": pa.int64(),
        "dpi": pa.int64(),
        "images": pa.list_(pa.struct({"id": pa.string(), "jpeg": pa.binary()})),
        "record": pa.string(),
    }
    later_columns = frozenset({"width", "height", "dpi", "images", "record"})
    failed_values: ClassVar = {"page_status": "failed"}
    text_files = TextFiles("markdown", "markdown", ".md")
    other_files = (FIGURES, OUTLINE, CHUNKS, ANNOTATION, SEARCHABLE_PDF)
    has_pages = True
    # Before there were modes, the model read every page.
    former_settings: ClassVar = {"mode": "model"}

    max_tokens: int | None
    mode: Mode

    # An actor's rows share one task, and so its bounds. The key is the id of the actor's context.
    _tasks: dict[int, ParseTask] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def steps(self) -> Mapping[str, Step]:
        return {LAYOUT: self.find_layout, "encoder": self.encode, "decoder": self.read}

    def calls_media(self, group: StageGroup) -> bool:
        return LAYOUT in group.stages or "decoder" in group.stages

    @property
    def settings(self) -> dict[str, Any]:
        if self.mode == "text":
            return {"mode": self.mode}
        settings = {"mode": self.mode} | super().settings | {"max_tokens": self.max_tokens}
        return settings | self.kind.parser_settings if isinstance(self.kind, DocumentParser) else settings

    @property
    def mostly_media(self) -> bool:
        return self.mode != "model"

    async def check(self, context: TaskContext) -> None:
        if self.mode != "text":
            await self._task(context).check()

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        """Rows cannot flow back, so all that the model may have to read is rendered now, at each likely rotation."""
        task = self._task(context)
        document = replace(work.document(data, file_name(work.payload)), data=await context.client.backend.put(data))
        page = PageRef(document, work.fields["page"])
        plan = await task.plan(page, replace(self._options, with_images=True))
        if isinstance(plan, Page):
            return work.finished(**page_columns(plan))
        renders = await self._render(task, views(page, plan))
        # Figures are cut from this image, since the document does not travel with the row.
        may_have_figures = plan.is_scan or any(block.label == "picture" for block in plan.blocks)
        image = await context.client.call(RenderPage(page)) if may_have_figures else None
        return replace(work, payload=_Row(plan, renders, image, await task.render_for_layout(page, plan)))

    async def find_layout(self, context: TaskContext, work: Work) -> Work:
        task = self._task(context)
        row: _Row = work.payload
        if row.png:
            plan = await task.guide(row.plan, row.png)
            # The crops that the layout adds are cut from the page's image.
            image = PageRef(replace(work.document(await row.png.get()), data=row.png), 0, attempt=0)
            added = await self._render(task, [replace(image, crop=plan.crops[position]) for position in plan.fallbacks])
            row = replace(row, plan=plan, renders=row.renders + added, png=None)
        if isinstance(task, ChatParseTask):
            row = replace(row, renders=await all_at_once([task.with_regions(images) for images in row.renders]))
        return replace(work, payload=row)

    async def encode(self, context: TaskContext, work: Work) -> Work:
        task = self._task(context)
        if isinstance(task, ChatParseTask):
            # Its answers decide what it encodes next, so `read` does both, in an actor that holds both stages.
            return work
        row: _Row = work.payload

        async def encode_rotations(rotations: list[DecodedMedia]) -> _Encoded:
            return [(each.info, await task.encode(each) if each.info.tokens else None) for each in rotations]

        encoded = await all_at_once([encode_rotations(rotations) for rotations in row.renders])
        return replace(work, payload=replace(row, renders=encoded))

    async def read(self, context: TaskContext, work: Work) -> Work:
        task = self._task(context)
        row: _Row = work.payload

        async def read_rotation(rotations: _Encoded, attempt: int) -> Reading:
            media_info, embeddings = rotations[attempt]
            assert media_info.page
            return await task.read(media_info, embeddings, self._options) if embeddings else Reading(media_info.page)

        if isinstance(task, ChatParseTask):
            options = replace(self._options, background=context.model.settings.is_remote)
            steps = [task.read_images(images, options, Timing()) for images in row.renders]
        else:
            steps = [read_upright(partial(read_rotation, rotations)) for rotations in row.renders]
        readings = await all_at_once(steps)
        # These options ask for no images, so laying the page out needs none of the document's bytes.
        page = await task.lay_out(PageRef(work.document(b""), work.fields["page"]), row.plan, readings, self._options)
        return work.finished(**await asyncio.to_thread(lambda: page_columns(_with_figures(page, row.image))))

    async def _render(self, task: ParseTask, waiting: list[PageRef]) -> list[Any]:
        """Each view at each of its likely rotations. A view that has parts is followed by those."""
        renders: list[Any] = []
        while waiting:
            view = waiting.pop(0)
            if isinstance(task, ChatParseTask):
                renders.append(await task.render_rotations(view))
                page_info = renders[-1][0].page_info
            else:
                first = await task.render(view, self._options)
                page_info = first.info.page
                assert page_info
                others = [replace(view, attempt=attempt) for attempt in range(1, len(page_info.rotations))]
                renders.append([first, *[await task.render(other, self._options) for other in others]])
            waiting += [replace(view, crop=part) for part in page_info.parts]
        return renders

    @property
    def _options(self) -> PageOptions:
        return PageOptions(self.max_tokens, adapter=self.adapter, mode=self.mode)

    def _task(self, context: TaskContext) -> ParseTask:
        """Ray Data bounds the pages in each stage. The task bounds the chat requests that those pages make."""
        if not isinstance(self.kind, DocumentParser):
            return ParseTask(context, max_rendered=1, max_in_flight=1)
        if id(context) not in self._tasks:
            max_in_flight = 2 * self.kind.model.settings.decoder.max_running
            self._tasks[id(context)] = self.kind.parse_task(context, _MAX_ENCODING, max_in_flight)
        return self._tasks[id(context)]


def file_name(item: Item) -> str:
    """What tells a text format, such as CSV, from the others."""
    if is_url(item.source):
        return office.name_of(item.source)
    return item.source if item.source and item.data is None and not item.is_embedded else item.name


def page_columns(page: Page) -> dict[str, Any]:
    """`markdown` and `blocks` are what /v1/ocr gives by default."""
    entry = PageWriter(WriterOptions(include_image_base64=False)).write(page)
    page = with_image_ids(page, entry["images"])
    # A picture that a file only links to has no image, and so no place in the whole document.
    blocks = [block for block in page.blocks if block.label != "picture" or block.image]
    return {
        "markdown": entry["markdown"],
        "page_status": page.status,
        "blocks": json.dumps(entry["blocks"]),
        **(entry["dimensions"] or {}),
        "images": [{"id": block.mark, "jpeg": block.image} for block in blocks if block.label == "picture"],
        "record": to_record(replace(page, blocks=tuple(blocks))),
    }


def _with_figures(page: Page, image: bytes | None) -> Page:
    if not image:
        return page
    return with_images(page, cache(lambda: Image.open(io.BytesIO(image))), PageOptions(with_images=True))
