"""The parse job: the parse task's steps, for one page in each row."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa

from triptych.documents.calls import CheckParser
from triptych.documents.task import ParseTask, RotationResult, blank_page, read_upright
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.graph.kind import TaskContext
from triptych.jobs.items import DOCUMENT_SUFFIXES
from triptych.jobs.job import Job, Step, TextFiles
from triptych.jobs.work import Work
from triptych.text.page import Page
from triptych.types import PageOptions, PageRef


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

    max_tokens: int | None

    @property
    def steps(self) -> Mapping[str, Step]:
        return {"encoder": self.encode, "decoder": self.read}

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"max_tokens": self.max_tokens}

    async def check(self, context: TaskContext) -> None:
        await context.client.call(CheckParser())

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        """Rows cannot flow back, so a page whose orientation is in doubt is rendered now at each likely rotation."""
        task = _task(context)
        document = replace(work.document(data), data=await context.client.backend.put(data))
        index = work.fields["page"]
        renders = [await task.render(PageRef(document, index, 0), self._options)]
        page_info = renders[0].info.page
        assert page_info
        if page_info.blank:
            return work.finished(**_columns(blank_page(index, page_info)))
        for attempt in range(1, len(page_info.rotations)):
            renders.append(await task.render(PageRef(document, index, attempt), self._options))
        return replace(work, payload=renders)

    async def encode(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)
        return replace(work, payload=[(render.info, await task.encode(render)) for render in work.payload])

    async def read(self, context: TaskContext, work: Work) -> Work:
        task = _task(context)

        async def read_rotation(attempt: int) -> RotationResult:
            media_info, embeddings = work.payload[attempt]
            return await task.read(media_info, embeddings, self._options)

        result = await read_upright(read_rotation)
        # The job asks for no images, so laying the page out needs none of the document's bytes.
        page = await task.lay_out(PageRef(work.document(b""), work.fields["page"]), result, self._options)
        return work.finished(**await asyncio.to_thread(_columns, page))

    @property
    def _options(self) -> PageOptions:
        return PageOptions(self.max_tokens, adapter=self.adapter)


def _task(context: TaskContext) -> ParseTask:
    """Only `ParseTask.run` heeds these bounds. In a job, Ray Data bounds the pages in each stage."""
    return ParseTask(context, max_rendered=1, max_in_flight=1)


def _columns(page: Page) -> dict[str, Any]:
    """They have the values that /v1/ocr gives by default."""
    entry = PageWriter(WriterOptions()).write(page)
    return {"markdown": entry["markdown"], "page_status": page.status, "blocks": json.dumps(entry["blocks"])}
