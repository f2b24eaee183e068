"""The parse job: the parse task's steps, for one page in each row."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from triptych.chat.media import DecodedMedia, all_at_once
from triptych.documents.calls import CheckParser
from triptych.documents.task import ParseTask, read_upright, views
from triptych.documents.types import Mode, PageOptions, Reading
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.jobs.items import DOCUMENT_SUFFIXES
from triptych.jobs.job import Job, Step, TextFiles
from triptych.jobs.work import Work
from triptych.text.page import Page
from triptych.types import Embeddings, MediaInfo, PageRef

# A page or a crop at each of its likely rotations. One that is blank, or has parts, has no embeddings.
_Encoded = list[tuple[MediaInfo, Ref[Embeddings] | None]]


@dataclass(frozen=True)
class ParseJob(Job):
    name = "parse"
    suffixes = DOCUMENT_SUFFIXES
    columns: ClassVar = {
        "page": pa.int64(),
        "markdown": pa.string(),
        "pages": pa.int64(),
        "page_status": pa.string(),
        "blocks": pa.string(),
    }
    failed_values: ClassVar = {"page_status": "failed"}
    text_files = TextFiles("markdown", "markdown", ".md")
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
        document = replace(work.document(data), data=await context.client.backend.put(data))
        page = PageRef(document, work.fields["page"])
        plan = await task.plan(page, self._options)
        if isinstance(plan, Page):
            return work.finished(**_columns(plan))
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
        return replace(work, payload=(plan, renders))

    async def encode(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)
        plan, renders = work.payload

        async def encode_rotations(rotations: list[DecodedMedia]) -> _Encoded:
            return [(each.info, await task.encode(each) if each.info.tokens else None) for each in rotations]

        return replace(work, payload=(plan, await all_at_once([encode_rotations(each) for each in renders])))

    async def read(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)
        plan, encoded = work.payload

        async def read_rotation(rotations: _Encoded, attempt: int) -> Reading:
            media_info, embeddings = rotations[attempt]
            assert media_info.page
            return await task.read(media_info, embeddings, self._options) if embeddings else Reading(media_info.page)

        readings = await all_at_once([read_upright(partial(read_rotation, rotations)) for rotations in encoded])
        # The job asks for no images, so laying the page out needs none of the document's bytes.
        page = await task.lay_out(PageRef(work.document(b""), work.fields["page"]), plan, readings, self._options)
        return work.finished(**await asyncio.to_thread(_columns, page))

    @property
    def _options(self) -> PageOptions:
        return PageOptions(self.max_tokens, adapter=self.adapter, mode=self.mode)


def _task(context: TaskContext) -> ParseTask:
    """Only `ParseTask.run` heeds these bounds. In a job, Ray Data bounds the pages in each stage."""
    return ParseTask(context, max_rendered=1, max_in_flight=1)


def _columns(page: Page) -> dict[str, Any]:
    """They have the values that /v1/ocr gives by default."""
    entry = PageWriter(WriterOptions()).write(page)
    return {"markdown": entry["markdown"], "page_status": page.status, "blocks": json.dumps(entry["blocks"])}
