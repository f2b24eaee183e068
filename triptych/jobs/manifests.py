"""The items that a manifest lists or holds."""

import base64
import hashlib
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

from triptych.errors import BadRequest, JobError
from triptych.jobs import storage, tables
from triptych.jobs.items import DOCUMENT_SUFFIXES, VIDEO_SUFFIXES, Item, is_url, suffix
from triptych.jobs.job import Job
from triptych.jobs.tables import MEDIA_COLUMNS, PROMPT, column_key
from triptych.media.fetch import decode_data_url

Cells = dict[str, Any]


def manifest_items(uri: str, job: Job) -> Iterator[Item]:
    """Embedded items come without their bytes, which `manifest_contents` reads later."""
    return with_versions(_Manifest(uri, job).items())


def with_versions(items: Iterator[Item]) -> Iterator[Item]:
    # On S3, looking up each file's version takes a request.
    with ThreadPoolExecutor(32) as pool:
        while chunk := list(islice(items, 64)):
            is_on_s3 = chunk[0].source.startswith(storage.S3)
            yield from pool.map(_with_version, chunk) if is_on_s3 else map(_with_version, chunk)


def manifest_contents(uri: str) -> Iterator[tuple[str, bytes]]:
    """The source and the bytes of each embedded item."""
    for number, row in enumerate(tables.rows(uri, (*MEDIA_COLUMNS, PROMPT))):
        try:
            value = None if isinstance(row, str) else _media(_by_key(row))
        except (BadRequest, ValueError):
            continue
        if isinstance(value, bytes):
            yield f"{uri}#{number}", value


class _Manifest:
    def __init__(self, uri: str, job: Job) -> None:
        self._uri = uri
        self._job = job
        self._folder = posixpath.dirname(uri)
        self._stem, _ = posixpath.splitext(posixpath.basename(uri))
        self._file_columns = job.file_columns
        named = [column_key(name) for name in (*(job.file_columns or ()), *job.used_columns)]
        self._usual = usual = _usual_columns(job)
        prompt = [PROMPT] if job.takes_prompts else []
        self._known = list(dict.fromkeys([*named, *usual, *prompt]))
        self._present = self._find_columns(set(named))
        self._used = [name for name in job.used_columns if column_key(name) in self._present]
        self._has_usual_column = not self._present.isdisjoint(usual)
        found = self._present | {column_key(name) for name in job.file_columns or () if self._has_usual_column}
        if lacking := [name for name in job.required_columns if column_key(name) not in found]:
            raise JobError(f"{uri} needs a column named {lacking[0]}, and has: {', '.join(sorted(self._present))}")

    def items(self) -> Iterator[Item]:
        types = tables.column_types(self._uri)
        for number, row in enumerate(tables.rows(self._uri, self._known)):
            row_source = f"{self._uri}#{number}"
            item = Item(row_source, name=f"{self._stem}/{number}", origin=self._uri, row=number, cell_types=types)
            try:
                if isinstance(row, str):
                    raise BadRequest(row)
                item.cells = {name: value for name, value in row.items() if not self._holds_file(name, value)}
                self._fill(item, _by_key(row))
            except (BadRequest, ValueError) as error:
                item.source = row_source
                item.version = "unreadable"
                item.fault = str(error)
            yield item

    def _find_columns(self, wanted: set[str]) -> set[str]:
        """Without a header, this reads on until it has seen the `wanted` columns."""
        present: set[str] = set()
        for row in tables.rows(self._uri, self._known):
            if isinstance(row, dict):
                present.update(map(column_key, row))
                if wanted <= present or tables.has_header(self._uri):
                    break
        return present or wanted

    def _holds_file(self, name: str, value: Any) -> bool:
        """Such a cell is not copied to the output."""
        key = column_key(name)
        if key not in MEDIA_COLUMNS and key not in map(column_key, self._file_columns or ()):
            return False
        if isinstance(value, str):
            return key == "bytes" or value.lstrip().startswith("data:")
        return isinstance(_unwrapped(value), bytes)

    def _fill(self, item: Item, cells: Cells) -> None:
        if self._job.takes_prompts:
            item.prompt = str(cells.get(PROMPT) or "").replace("\r\n", "\n").strip() or None
        # A row's own prompt replaces the template that would use the columns.
        if not item.prompt:
            item.columns = {name: cells.get(column_key(name)) for name in self._used}
        if self._file_columns is not None:
            self._fill_files(item, cells)
            return
        value = _media(cells)
        if isinstance(value, bytes):
            item.is_embedded = True
            item.version = hashlib.sha256(value).hexdigest()[:16]
        elif value:
            self._set_source(item, self._locate(value))
        elif item.has_text:
            if item.row == 0 and not self._has_usual_column:
                self._check_has_no_files(cells)
            item.source = ""
        else:
            raise BadRequest("the row has no path, URL or bytes.")

    def _fill_files(self, item: Item, cells: Cells) -> None:
        for name in self._file_columns or ():
            is_missing = column_key(name) not in self._present
            usual_cells = {key: cells[key] for key in self._usual if key in cells}
            value = _media(usual_cells) if is_missing else _as_list_if_json(cells.get(column_key(name)))
            if isinstance(value, list):
                item.files[name] = [self._locate(each) for each in value]
            elif _unwrapped(value) or (isinstance(value, dict) and any(value.values())):
                item.files[name] = self._locate(value)
        item.source = ""
        if first := next(_locations(item), None):
            self._set_source(item, first)

    def _check_has_no_files(self, cells: Cells) -> None:
        """A column of files that has an unknown name would otherwise be ignored, and its prompts answered blindly."""
        used = {PROMPT, *map(column_key, self._used)}
        for name, value in cells.items():
            if name not in used and isinstance(value, str) and suffix(value) in DOCUMENT_SUFFIXES | VIDEO_SUFFIXES:
                raise JobError(f"{self._uri} has files in the column {name}. Rename it to path or url")

    def _locate(self, cell: Any) -> str:
        value = _unwrapped(cell)
        if isinstance(value, bytes):
            return f"data:;base64,{base64.b64encode(value).decode()}"
        if not isinstance(value, str) or not value:
            raise BadRequest(f"{str(cell)[:80]!r} is not a path or a URL.")
        if is_url(value):
            return value
        path = unquote(urlsplit(value).path) if value.startswith("file:") else value
        return path if path.startswith(storage.S3) else _joined(self._folder, path)

    def _set_source(self, item: Item, location: str) -> None:
        item.source = location
        if is_url(location):
            item.name = unquote(posixpath.basename(urlsplit(location).path)) or item.name
        elif location.startswith(f"{self._folder}/"):
            item.name = location.removeprefix(f"{self._folder}/")
        else:
            item.name = posixpath.basename(location)


def _usual_columns(job: Job) -> Sequence[str]:
    """The usual names that may stand for a job's one file. For an optional file, `url` may well be something else."""
    if job.file_columns is None:
        return MEDIA_COLUMNS
    if len(job.file_columns) != 1 or job.file_columns[0] not in job.required_columns:
        return ()
    return [name for name in MEDIA_COLUMNS if name not in map(column_key, job.used_columns)]


def _as_list_if_json(cell: Any) -> Any:
    """A CSV's cell holds several files as a JSON list. A path that only begins with a bracket stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(cell)
    return cell


def _by_key(row: Cells) -> Cells:
    return {column_key(name): value for name, value in row.items()}


def _unwrapped(cell: Any) -> Any:
    # Hugging Face's datasets store an image as its bytes and its path.
    value = cell.get("bytes") or cell.get("path") or cell.get("url") if isinstance(cell, dict) else cell
    return value.strip() if isinstance(value, str) else value


def _media(row: Cells) -> bytes | str | None:
    """The row's bytes if it has any, and otherwise its first path or URL."""
    cells = [(name, _unwrapped(row[name])) for name in MEDIA_COLUMNS if name in row]
    if any(name in tables.TYPED_COLUMNS for name, _ in cells):
        cells = [(name, value) for name, value in cells if name != "source"]
    for column, value in sorted(cells, key=lambda cell: not isinstance(cell[1], bytes)):
        if isinstance(value, bytes) and value:
            return value
        if isinstance(value, str) and value.startswith("data:"):
            return decode_data_url(value)
        if isinstance(value, str) and value:
            return decode_data_url(f"data:;base64,{value}") if column == "bytes" else value
    return None


def _locations(item: Item) -> Iterator[str]:
    """The item's files, apart from those that the row itself holds."""
    for value in item.files.values():
        yield from (each for each in ([value] if isinstance(value, str) else value) if not each.startswith("data:"))


def _joined(folder: str, path: str) -> str:
    if folder.startswith(storage.S3) and not path.startswith("/"):
        return storage.S3 + posixpath.normpath(posixpath.join(folder.removeprefix(storage.S3), path))
    return storage.to_uri(path if path.startswith("~/") else posixpath.join(folder, path))


def _with_version(item: Item) -> Item:
    """Looks up the item's files. The versions of those after the first follow a "+", for `with_digest`."""
    if item.is_embedded or item.fault or item.data is not None or not item.source:
        return item
    found = {location: _look_up(location) for location in dict.fromkeys((item.source, *_locations(item)))}
    item.version = "+".join(version for _, version in found.values())
    source, _ = found[item.source]
    if source != item.source:
        depth = len(re.split(r"[/\\]", item.name))
        item.source = source
        item.name = "/".join(source.split("/")[-depth:])

    def respelled(location: str) -> str:
        return found[location][0] if location in found else location

    for name, value in item.files.items():
        item.files[name] = respelled(value) if isinstance(value, str) else list(map(respelled, value))
    return item


def _look_up(location: str) -> tuple[str, str]:
    """The file's path, in another spelling if need be, and its version."""
    if is_url(location):
        return location, ""
    # Windows writes its own separator, and macOS its own form of accents.
    slashed = location.replace("\\", "/")
    for path in dict.fromkeys((location, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))):
        with suppress(OSError, ValueError):
            version = storage.version(storage.stat(path))
            if version != storage.MISSING:
                return path, version
    return location, storage.MISSING
