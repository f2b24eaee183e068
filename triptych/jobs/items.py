"""One input of a job, and how its bytes are read."""

import asyncio
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from pyarrow.fs import FileInfo, FileType

from triptych.errors import BadRequest
from triptych.jobs import storage
from triptych.media.fetch import Fetcher
from triptych.settings import Limits

Task = Literal["caption", "parse"]

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".flv", ".wmv", ".ogv", ".3gp"}
SUFFIXES: dict[Task, set[str]] = {"caption": IMAGES | VIDEOS, "parse": IMAGES | {".pdf"}}


@dataclass(slots=True)
class Item:
    """`version` changes when the result would. `name` is the relative path that its own output files follow.

    An item inside a manifest or a shard has that file as its `container`, and gets its `data` from there. One with a
    `fault` fails for that reason. `done` are the pages that have results.
    """

    source: str
    version: str = ""
    name: str = ""
    prompt: str | None = None
    container: str | None = None
    data: bytes | None = None
    fault: str | None = None
    done: frozenset[int] = frozenset()


def suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def is_hidden(path: str) -> bool:
    """Such as the ._ twin that macOS gives each file in an archive."""
    return any(part.startswith(".") and part not in (".", "..") for part in path.split("/"))


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "data:"))


def file_version(info: FileInfo) -> str:
    return f"{info.size}-{info.mtime_ns}" if info.type == FileType.File else "missing"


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
