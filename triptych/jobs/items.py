"""One input of a job, and how its bytes are read."""

import asyncio
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from pyarrow.fs import FileType

from triptych.errors import BadRequest
from triptych.jobs import storage
from triptych.media.fetch import Fetcher
from triptych.settings import Limits

Task = Literal["caption", "parse"]

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
IMAGES |= {".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm"}
VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".flv", ".wmv", ".ogv", ".3gp"}
SUFFIXES: dict[Task, set[str]] = {"caption": IMAGES | VIDEOS, "parse": IMAGES | {".pdf"}}


@dataclass(slots=True)
class Item:
    """`version` is that of its bytes, and after a + that of its own prompt. Its output files follow `name`.

    `origin` is the manifest or the shard that has it. If that also holds its bytes, it is `inside`, and gets its `data`
    from there. One with a `fault` fails for that reason. Of a document's `pages`, those in `done` have results.
    """

    source: str
    version: str = ""
    name: str = ""
    prompt: str | None = None
    origin: str = ""
    inside: bool = False
    data: bytes | None = None
    fault: str | None = None
    pages: int | None = None
    done: frozenset[int] = frozenset()


def suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def is_hidden(path: str) -> bool:
    """Such as the ._ twin that macOS gives each file in an archive."""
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


def _read_file(uri: str, most: int) -> bytes:
    try:
        if (info := storage.stat(uri)).type != FileType.File:
            raise BadRequest("there is no such file.")
        if info.size > most:
            raise BadRequest(f"the file is over the limit of {most:,} bytes.")
        return storage.read(uri)
    except (OSError, ValueError) as error:
        raise BadRequest(f"the file cannot be read: {error}") from None
