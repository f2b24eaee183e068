"""One input of a job, and how its bytes are read."""

import asyncio
from dataclasses import dataclass
from pathlib import PurePosixPath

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
    source: str
    # It changes with the item's bytes. After a "+" comes a digest of the item's own prompt, if it has one.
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


def suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def is_hidden(path: str) -> bool:
    """Hidden files include the `._` companion that macOS adds for each file in an archive."""
    return any(part.startswith(".") and part not in (".", "..") for part in path.split("/"))


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "data:"))


async def read_item(item: Item, limits: Limits) -> bytes:
    if item.fault:
        raise BadRequest(item.fault)
    if item.data is not None:
        return item.data
    if is_url(item.source):
        return await Fetcher(limits).fetch(item.source)
    return await asyncio.to_thread(_read_file, item.source, limits.max_body_bytes)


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
