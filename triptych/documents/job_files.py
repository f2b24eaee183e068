"""The files that a parse job derives from each document's rows. The Markdown is written last, and so marks it done."""

import asyncio
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from typing import NoReturn

from triptych.chat.media import all_at_once
from triptych.documents import office
from triptych.documents.job import ANNOTATION, CHUNKS, FIGURES, OUTLINE, SEARCHABLE_PDF, ParseJob, file_name
from triptych.documents.whole.annotations import Annotator
from triptych.documents.whole.builder import DocumentBuilder, Exports
from triptych.errors import BadRequest, JobError, TriptychError
from triptych.jobs import storage
from triptych.jobs.exports import DerivedFiles, written_text_files
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.inputs import with_contents
from triptych.jobs.items import Item, is_embedded_in, read_item
from triptych.jobs.scratch import ScratchMap
from triptych.jobs.work import Work
from triptych.media.pages.source import PageSource
from triptych.settings import JOB_LIMITS, Limits

_EXPORTS_FILE = "exports.json"
_FORMAT_VERSION = 1
_COLUMNS = ["source", "origin", "name", "page", "pages", "status", "markdown", "images", "record"]
_ROWS_AT_ONCE = 64
_RENEW_SECONDS = 10


def change_exports(folder: JobFolder, exports: Exports) -> None:
    """Deletes all documents' files, so that they are made again from the rows."""
    files = DerivedFiles(folder)
    for row in folder.rows(["name"]):
        files.delete(row["name"])
    summary = {"format_version": _FORMAT_VERSION, "exports": asdict(exports)}
    folder.write(_EXPORTS_FILE, json.dumps(summary, indent=2).encode() + b"\n")


def stored_exports(uri: str) -> Exports:
    try:
        summary = json.loads(storage.read(f"{uri}/{_EXPORTS_FILE}"))
        if summary["format_version"] != _FORMAT_VERSION:
            raise JobError(f"{uri}/{_EXPORTS_FILE} needs a newer Triptych")
        return Exports(**summary["exports"])
    except FileNotFoundError:
        return Exports()
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{uri}/{_EXPORTS_FILE} is damaged. Delete it, and give the export options again") from None


def with_given(stored: Exports, given: Exports) -> Exports:
    """A folder keeps the exports that a later command does not mention."""
    changes = {key: value for key, value in asdict(given).items() if value is not None and value is not False}
    return Exports(**asdict(stored) | changes)


def _no_annotator() -> NoReturn:
    raise AssertionError("no annotations were asked for")


class DocumentWriter:
    """It begins with the folder's rows that have no Markdown yet. `problems` has each export that was not made."""

    def __init__(
        self,
        folder: JobFolder,
        exports: Exports | None = None,
        annotator: Callable[[], Annotator] = _no_annotator,
        limits: Limits | None = None,
    ) -> None:
        self._folder = folder
        self._exports = exports or Exports()
        self._annotator = annotator
        self._limits = limits or Limits.model_validate(JOB_LIMITS)
        self._pages = PageSource(self._limits, processes=1)
        self._unfinished: dict[str, DocumentBuilder] = {}
        # The chat model's engine belongs to the loop in which it first ran.
        self.loop = asyncio.new_event_loop()
        self._one_pdf = asyncio.Lock()
        self.problems: list[tuple[str, str]] = []
        written = written_text_files(folder)

        def is_missing(row: Row) -> bool:
            return row["page"] is not None and ParseJob.text_files.path(row["name"]) not in written

        # The rows' text and images are read only if some document needs them.
        if any(map(is_missing, folder.rows(["name", "page"]))):
            self.add(_each_page_once(filter(is_missing, folder.rows(_COLUMNS))))

    def add(self, rows: Iterable[Row]) -> None:
        """The rows must be committed already. A document that could not be opened has no pages, and gets no file."""
        try:
            self.loop.run_until_complete(self._add(row for row in rows if row["page"] is not None))
        except TriptychError as error:
            raise JobError(f"{error.message.rstrip('.')}. Run the command again to go on") from None

    async def _add(self, rows: Iterator[Row]) -> None:
        renewing = asyncio.create_task(self._keep_lock())
        try:
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                await all_at_once([self._builder(row["name"]).add(row) for row in some])
                last_rows = {row["name"]: row for row in some}.values()
                complete = [row for row in last_rows if len(self._unfinished[row["name"]]) == row["pages"]]
                files = [
                    (FIGURES.path(row["name"]) + image["id"], image["jpeg"])
                    for row in some
                    for image in row.get("images") or ()
                ]
                markdown_files = await all_at_once([self._finish(row, files) for row in complete])
                self._folder.write_many(files)
                self._folder.write_many(markdown_files)
        finally:
            renewing.cancel()

    async def _keep_lock(self) -> None:
        """A chat model may take longer over one document than the lock on S3 lasts."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            self._folder.renew_lock()

    def _builder(self, name: str) -> DocumentBuilder:
        if name not in self._unfinished:
            figure_folder = posixpath.basename(FIGURES.path(name).rstrip("/"))
            self._unfinished[name] = DocumentBuilder(self._exports, self._annotator, figure_folder)
        return self._unfinished[name]

    async def _finish(self, row: Row, files: list[tuple[str, bytes]]) -> tuple[str, bytes]:
        """Returns the Markdown file, and adds the document's other files to `files`."""
        name = row["name"]
        with closing(self._unfinished.pop(name)) as builder:
            document = builder.write()
            markdown = document.pop("markdown")
            if any(document.values()):
                files.append((OUTLINE.path(name), _json_lines([document])))
            if not builder.older_pages:
                await self._export(builder, row, files)
            elif self._exports != Exports():
                self.problems.append((row["source"], "an earlier release parsed it. Choose another --output for it"))
        return ParseJob.text_files.path(name), f"{markdown}\n".encode()

    async def _export(self, builder: DocumentBuilder, row: Row, files: list[tuple[str, bytes]]) -> None:
        name = row["name"]
        source = {"source": row["source"]}
        if self._exports.chunk_tokens:
            files.append((CHUNKS.path(name), _json_lines(source | chunk for chunk in builder.chunks())))
        if self._exports.searchable_pdf:
            try:
                await self._write_pdf(builder, row)
            except BadRequest as error:
                self.problems.append((row["source"], f"no searchable PDF: {error.message}"))
        if self._exports.schema is not None:
            result = await builder.annotation()
            files.append((ANNOTATION.path(name), _json_lines([source | result])))
            if result["error"]:
                self.problems.append((row["source"], f"no annotation: {result['error']}"))

    async def _write_pdf(self, builder: DocumentBuilder, row: Row) -> None:
        """Office files are passed over. A PDF may be large, so only one is in memory at a time."""
        origin = row["origin"] or ""
        is_embedded = is_embedded_in(row["source"], origin)
        async with self._one_pdf:
            (item,) = with_contents([Item(row["source"], name=row["name"], origin=origin, is_embedded=is_embedded)])
            original = Work(item.source, None).document(await read_item(item, self._limits), file_name(item))
            if not office.is_office(original):
                self._folder.write(SEARCHABLE_PDF.path(item.name), builder.searchable_pdf(self._pages, original))


def _each_page_once(rows: Iterable[Row]) -> Iterator[Row]:
    """A document that several input rows name has a copy of its pages for each."""
    seen = ScratchMap[None]()
    for row in rows:
        key = f"{row['page']} {row['name']}"
        if key not in seen:
            seen[key] = None
            yield row


def _json_lines(values: Iterable[object]) -> bytes:
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)
