"""The parse job: the parse task's steps, for one page in each row."""

import asyncio
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

import pyarrow as pa
from PIL import Image

from triptych.chat.media import DecodedMedia, all_at_once
from triptych.documents import office
from triptych.documents.calls import CheckParser, RenderPage
from triptych.documents.layout import with_images
from triptych.documents.task import ParseTask, read_upright, views
from triptych.documents.types import Mode, PageOptions, Reading
from triptych.documents.whole.figures import with_image_ids
from triptych.documents.whole.records import to_record
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.jobs.items import DOCUMENT_SUFFIXES, Item, is_url
from triptych.jobs.job import Job, Step, TextFiles
from triptych.jobs.work import Work
from triptych.text.page import Page
from triptych.types import Embeddings, MediaInfo, PageRef

# A page or a crop at each of its likely rotations. One that is blank, or has parts, has no embeddings.
_Encoded = list[tuple[MediaInfo, Ref[Embeddings] | None]]

FIGURES = TextFiles("images", "markdown", ".figures/")
OUTLINE = TextFiles("record", "outline", ".json")
CHUNKS = TextFiles("record", "chunks", ".jsonl")
ANNOTATION = TextFiles("record", "annotations", ".json")
SEARCHABLE_PDF = TextFiles("record", "searchable", ".pdf")


@dataclass(frozen=True)
class ParseJob(Job):
    name = "parse"
    suffixes = DOCUMENT_SUFFIXES | {*office.SUFFIXES, *office.LEGACY_SUFFIXES}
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
    ends_in_media = True
    # Before there were modes, the model read every page.
    former_settings: ClassVar = {"mode": "model"}

    max_tokens: int | None
    mode: Mode

    @property
    def steps(self) -> Mapping[str, Step]:
        return {"encoder": self.encode, "decoder": self.read}

    @property
    def settings(self) -> dict[str, Any]:
        if self.mode == "text":
            return {"mode": self.mode}
        return {"mode": self.mode} | super().settings | {"max_tokens": self.max_tokens}

    @property
    def mostly_media(self) -> bool:
        return self.mode != "model"

    async def check(self, context: TaskContext) -> None:
        if self.mode != "text":
            await context.client.call(CheckParser())

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        """Rows cannot flow back, so all that the model may have to read is rendered now, at each likely rotation."""
        task = _task(context)
        document = replace(work.document(data, file_name(work.payload)), data=await context.client.backend.put(data))
        page = PageRef(document, work.fields["page"])
        plan = await task.plan(page, replace(self._options, with_images=True))
        if isinstance(plan, Page):
            return work.finished(**page_columns(plan))
        waiting = views(page, plan)
        renders = []
        while waiting:
            view = waiting.pop(0)
            first = await task.render(view, self._options)
            page_info = first.info.page
            assert page_info
            others = [replace(view, attempt=attempt) for attempt in range(1, len(page_info.rotations))]
            renders.append([first, *[await task.render(other, self._options) for other in others]])
            waiting += [replace(view, crop=part) for part in page_info.parts]
        # Figures are cut from this image, since the document does not travel with the row.
        may_have_figures = plan.is_scan or any(block.label == "picture" for block in plan.blocks)
        image = await context.client.call(RenderPage(page)) if may_have_figures else None
        return replace(work, payload=((plan, image), renders))

    async def encode(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)
        kept, renders = work.payload

        async def encode_rotations(rotations: list[DecodedMedia]) -> _Encoded:
            return [(each.info, await task.encode(each) if each.info.tokens else None) for each in rotations]

        return replace(work, payload=(kept, await all_at_once([encode_rotations(each) for each in renders])))

    async def read(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)
        (plan, image), encoded = work.payload

        async def read_rotation(rotations: _Encoded, attempt: int) -> Reading:
            media_info, embeddings = rotations[attempt]
            assert media_info.page
            return await task.read(media_info, embeddings, self._options) if embeddings else Reading(media_info.page)

        readings = await all_at_once([read_upright(partial(read_rotation, rotations)) for rotations in encoded])
        # These options ask for no images, so laying the page out needs none of the document's bytes.
        page = await task.lay_out(PageRef(work.document(b""), work.fields["page"]), plan, readings, self._options)
        return work.finished(**await asyncio.to_thread(lambda: page_columns(_with_figures(page, image))))

    @property
    def _options(self) -> PageOptions:
        return PageOptions(self.max_tokens, adapter=self.adapter, mode=self.mode)


def _task(context: TaskContext) -> ParseTask:
    """Only `ParseTask.run` heeds these bounds. In a job, Ray Data bounds the pages in each stage."""
    return ParseTask(context, max_rendered=1, max_in_flight=1)


def file_name(item: Item) -> str:
    """What tells a text format, such as CSV, from the others."""
    if is_url(item.source):
        return office.name_of(item.source)
    return item.source if item.source and not item.is_embedded else item.name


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
