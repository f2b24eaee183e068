"""For the Python API: gathers each document's pages into one row, with the exports that were asked for."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from graphs.local_models import LocalAnnotator
from triptych.chat.media import all_at_once
from triptych.documents import office
from triptych.documents.job import ParseJob, file_name
from triptych.documents.whole.builder import DocumentBuilder, Exports
from triptych.errors import BadRequest, JobError, TriptychError
from triptych.graph.kind import TaskContext
from triptych.jobs.work import Work
from triptych.media.pages.source import PageSource
from triptych.settings import Limits

# The pages of one input row share this column's value.
DOCUMENT_ID = "_triptych_document"
_FILE = "_triptych_file"
DOCUMENT_COLUMNS: Mapping[str, pa.DataType] = {
    "status": pa.string(),
    "error": pa.string(),
    "pages": pa.int64(),
    "markdown": pa.large_string(),
    "outline": pa.string(),
    "figures": pa.string(),
    "images": ParseJob.columns["images"],
    "chunks": pa.large_string(),
    "annotation": pa.string(),
    "citations": pa.string(),
    "searchable_pdf": pa.large_binary(),
}
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class ParseKeepingFile(ParseJob):
    """The first page's row also holds the file, unless that is an office file, for its searchable copy."""

    columns: ClassVar = {**ParseJob.columns, _FILE: pa.large_binary()}

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        if work.fields["page"] == 0 and not office.is_office(work.document(data, file_name(work.payload))):
            work = replace(work, fields=work.fields | {_FILE: data})
        return await super().preprocess(context, work, data)


class GatherPages:
    """An actor that is given the rows of one document at a time."""

    def __init__(self, config: str | Path | None, exports: Exports, limits: Limits) -> None:
        self._exports = exports
        self._annotator = LocalAnnotator(config, exports, limits)
        self._pages = PageSource(limits, processes=1)
        self._loop = asyncio.new_event_loop()

    def __call__(self, pages: pa.Table) -> pa.Table:
        try:
            fields = self._loop.run_until_complete(self._gather(pages))
        except TriptychError as error:
            raise JobError(error.message) from None
        ours = {DOCUMENT_ID, "status", "error", *ParseKeepingFile.columns}
        table = pages.select([name for name in pages.column_names if name not in ours]).slice(0, 1)
        results = pa.Table.from_pylist([fields], pa.schema(DOCUMENT_COLUMNS))
        return pa.table([*table.columns, *results.columns], [*table.column_names, *results.column_names])

    async def _gather(self, pages: pa.Table) -> dict[str, Any]:
        errors = [error for error in pages["error"].to_pylist() if error]
        if pages["page"].null_count:
            return {"status": "failed", "error": errors[0]}
        rows = pages.select(["page", "status", "images", "record"]).sort_by("page")
        with closing(DocumentBuilder(self._exports, self._annotator)) as builder:
            for batch in rows.to_batches(_ROWS_AT_ONCE):
                await all_at_once([builder.add(row) for row in batch.to_pylist()])
            fields = builder.write()
            fields |= {key: json.dumps(fields[key]) for key in ("outline", "figures")}
            if self._exports.chunk_tokens:
                fields["chunks"] = json.dumps(list(builder.chunks()))
            if self._exports.schema is not None:
                result = await builder.annotation()
                if result["error"]:
                    errors.append(f"annotation: {result['error']}")
                else:
                    fields |= {key: json.dumps(result[key]) for key in ("annotation", "citations")}
            for data in pages[_FILE].drop_null().to_pylist() if self._exports.searchable_pdf else ():
                original = Work(pages[DOCUMENT_ID][0].as_py(), None).document(data)
                try:
                    fields["searchable_pdf"] = builder.searchable_pdf(self._pages, original)
                except BadRequest as error:
                    errors.append(f"searchable PDF: {error.message}")
        images = [image for each in rows["images"].to_pylist() for image in each or ()]
        outcome = {"status": "failed", "error": errors[0]} if errors else {"status": "ok"}
        return fields | outcome | {"pages": len(rows), "images": images}
