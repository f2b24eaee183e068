"""One input of a job, and how its bytes are read."""

import asyncio
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileType

from triptych.errors import BadRequest
from triptych.jobs import storage
from triptych.media.fetch import Fetcher
from triptych.settings import Limits

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif",
    ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".flv", ".wmv", ".ogv", ".3gp",
}  # fmt: skip
DOCUMENT_SUFFIXES = IMAGE_SUFFIXES | {".pdf"}


@dataclass(slots=True)
class Item:
    """Items with the same `source` and `version` are equal work, which is done once."""

    # The path or the URL of the item's file. It is empty for a manifest's row that has no file.
    source: str
    # It changes with the file's bytes. After a "+" comes a digest of the item's prompt, columns and files, if any.
    version: str = ""
    # The item's output files are named after this.
    name: str = ""
    prompt: str | None = None
    # The manifest or the shard that lists the item. If that file also holds the item's bytes, the item is embedded.
    origin: str = ""
    is_embedded: bool = False
    data: bytes | None = None
    # The item's row fails with this message, and nothing is read.
    fault: str | None = None
    # For a document that an earlier run began: its page count, and the pages that have rows.
    pages: int | None = None
    done_pages: frozenset[int] = frozenset()
    # The row's values in the job's `used_columns`, by the job's spelling of their names. A CSV's values are all text,
    # and its empty cell is "". JSON and Parquet keep their types. A column that the manifest lacks is left out, and
    # one that only this row lacks is None.
    columns: dict[str, Any] = field(default_factory=dict)
    # For each of the job's `file_columns` whose cell is not empty, an absolute path, an s3:// URI or a URL, or a list
    # of them if the cell is a list. Bytes in a cell become a data URL. `read_file` reads any of these.
    files: dict[str, str | list[str]] = field(default_factory=dict)
    # The row's number in its manifest, from 0, and all its values by the header's names, with their types if the
    # manifest declares any. These go to the output. Equal work may differ in them, so a job's steps do not get them.
    row: int | None = None
    cells: dict[str, Any] = field(default_factory=dict)
    cell_types: pa.Schema | None = None

    @property
    def has_text(self) -> bool:
        """Whether the row gives a chat model something to answer, even without a file."""
        return bool(self.prompt) or any(value not in (None, "") for value in self.columns.values())


def suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def is_hidden(path: str) -> bool:
    """Hidden files include the `._` companion that macOS adds for each file in an archive."""
    return any(part.startswith(".") and part not in (".", "..") for part in path.split("/"))


def is_embedded_in(source: str, origin: str | None) -> bool:
    """Whether a stored row's bytes are inside its manifest or its shard."""
    return bool(origin) and source.startswith(f"{origin}#")


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "data:"))


async def read_item(item: Item, limits: Limits) -> bytes:
    """Raises `BadRequest` for an item that has a `fault`. An item with no file has no bytes."""
    if item.fault:
        raise BadRequest(item.fault)
    if item.data is not None:
        return item.data
    return await read_file(item, item.source, limits) if item.source else b""


async def read_file(item: Item, location: str, limits: Limits) -> bytes:
    """Reads one of `item.files`, which may be a member of a shard. Raises `BadRequest` for a fault of that file."""
    if item.data is not None:
        return item.data
    if is_url(location):
        return await Fetcher(limits).fetch(location)
    return await asyncio.to_thread(_read_file, location, limits.max_body_bytes)


def _read_file(uri: str, max_bytes: int) -> bytes:
    try:
        info = storage.stat(uri)
        if info.type != FileType.File:
            raise BadRequest("there is no such file.")
        if info.size > max_bytes:
            raise BadRequest(f"the file is over the limit of {max_bytes:,} bytes.")
        return storage.read(uri)
    except (OSError, ValueError) as error:
        raise BadRequest(f"the file cannot be read: {error}") from None
