"""Makes one document of a parse job's rows, with the exports that were asked for."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from triptych.documents.searchable import scanned_text, searchable_pdf
from triptych.documents.whole.annotations import Annotator, Schema
from triptych.documents.whole.chunks import MIN_CHUNK_TOKENS, chunks
from triptych.documents.whole.document import WholeDocument
from triptych.documents.whole.records import PageSpool, from_record, to_record
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.errors import BadRequest, JobError
from triptych.media.pages.source import PageSource
from triptych.text.page import Page
from triptych.types import Document


@dataclass(frozen=True)
class Exports:
    """Each has the meaning of the option of `triptych parse` with the same name."""

    chunk_tokens: int | None = None
    schema: Schema | None = None
    describe_figures: bool = False
    figure_schema: Schema | None = None
    annotation_model: str | None = None
    searchable_pdf: bool = False

    def __post_init__(self) -> None:
        if self.chunk_tokens is not None and self.chunk_tokens < MIN_CHUNK_TOKENS:
            raise JobError(f"a chunk needs at least {MIN_CHUNK_TOKENS} tokens")

    @property
    def annotates_figures(self) -> bool:
        return self.describe_figures or self.figure_schema is not None

    @property
    def annotates(self) -> bool:
        return self.annotates_figures or self.schema is not None


class DocumentBuilder:
    """Takes the rows in any order. `annotator` is first called when the chat model is needed."""

    def __init__(self, exports: Exports, annotator: Callable[[], Annotator], figure_folder: str = "") -> None:
        self._exports = exports
        self._annotator = annotator
        self._figure_folder = figure_folder
        self._spool = PageSpool()
        self._figure_annotations: dict[str, dict[str, Any]] = {}
        # The pages whose rows an earlier release wrote, which have Markdown but no record.
        self.older_pages: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._spool)

    async def add(self, row: dict[str, Any]) -> None:
        index = row["page"]
        record = row.get("record")
        if not record:
            if row["status"] == "ok":
                self.older_pages[index] = row["markdown"]
            record = to_record(Page(index, "failed"))
        elif self._exports.annotates_figures and row["images"]:
            record = to_record(await self._annotate_figures(from_record(record), row["images"]))
        self._spool.add(index, record)

    def write(self) -> dict[str, Any]:
        """The document's `markdown`, `outline` and `figures`."""
        if self.older_pages:
            return {"markdown": "\n\n".join(filter(None, self._page_texts())), "outline": [], "figures": []}
        markdown, figures = self._document.write()
        figures = [figure | self._figure_annotations.get(figure["id"], {}) for figure in figures]
        return {"markdown": markdown, "outline": self._document.outline(), "figures": figures}

    def chunks(self) -> Iterator[dict[str, Any]]:
        assert self._exports.chunk_tokens
        return chunks(self._document.elements(), self._exports.chunk_tokens)

    async def annotation(self) -> dict[str, Any]:
        """The `annotation` and its `citations`, or the `error` for which the chat model gave none."""
        assert self._exports.schema is not None
        try:
            text, citations = await self._annotator().annotate_document(self._document, self._exports.schema, None)
        except BadRequest as error:
            return {"annotation": None, "citations": [], "error": error.message}
        return {"annotation": json.loads(text), "citations": citations, "error": None}

    def searchable_pdf(self, pages: PageSource, original: Document) -> bytes:
        return searchable_pdf(pages, original, map(scanned_text, self._spool))

    def close(self) -> None:
        self._spool.close()

    @cached_property
    def _document(self) -> WholeDocument:
        return WholeDocument(self._spool, self._figure_folder)

    async def _annotate_figures(self, page: Page, images: list[dict[str, Any]]) -> Page:
        files = {image["id"]: image["jpeg"] for image in images}
        blocks = (replace(b, image=files.get(b.mark)) if b.label == "picture" else b for b in page.blocks)
        entries = [{"id": name} for name in files]
        page = replace(page, blocks=tuple(blocks))
        page = await self._annotator().annotate_figures(page, entries, self._exports.figure_schema)
        self._figure_annotations |= {entry["id"]: entry for entry in entries}
        return page

    def _page_texts(self) -> Iterator[str]:
        for page in self._spool:
            if page.status == "failed":
                yield self.older_pages.get(page.index, f"<!-- page {page.index} failed -->")
            else:
                yield PageWriter(WriterOptions()).write(page)["markdown"]
