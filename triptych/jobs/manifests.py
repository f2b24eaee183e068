"""The items that a manifest lists or holds."""

import hashlib
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

from triptych.errors import BadRequest
from triptych.jobs import storage, tables
from triptych.jobs.items import Item, is_url
from triptych.media.fetch import decode_data_url


def manifest_items(uri: str) -> Iterator[Item]:
    """Embedded items come without their bytes, which `manifest_contents` reads later."""
    items = (_item(uri, number, row) for number, row in enumerate(tables.rows(uri)))
    # On S3, looking up each file's version takes a request.
    with ThreadPoolExecutor(32) as pool:
        while chunk := list(islice(items, 64)):
            is_on_s3 = chunk[0].source.startswith(storage.S3)
            yield from pool.map(_with_version, chunk) if is_on_s3 else map(_with_version, chunk)


def manifest_contents(uri: str) -> Iterator[tuple[str, bytes]]:
    """The source and the bytes of each embedded item."""
    for number, row in enumerate(tables.rows(uri)):
        item = _item(uri, number, row)
        if item.data is not None:
            yield item.source, item.data


def _item(uri: str, number: int, row: tables.Row) -> Item:
    folder = posixpath.dirname(uri)
    stem, _ = posixpath.splitext(posixpath.basename(uri))
    row_source = f"{uri}#{number}"
    item = Item(row_source, name=f"{stem}/{number}", origin=uri)
    try:
        if isinstance(row, str):
            raise BadRequest(row)
        item.prompt = str(row.get(tables.PROMPT) or "").replace("\r\n", "\n").strip() or None
        value = _media(row)
        if isinstance(value, bytes):
            item.data = value
            item.is_embedded = True
            item.version = hashlib.sha256(value).hexdigest()[:16]
        elif is_url(value):
            item.source = value
            item.name = unquote(posixpath.basename(urlsplit(value).path)) or item.name
        else:
            path = unquote(urlsplit(value).path) if value.startswith("file:") else value
            item.source = path if path.startswith(storage.S3) else _joined(folder, path)
            below = item.source.startswith(f"{folder}/")
            item.name = item.source.removeprefix(f"{folder}/") if below else posixpath.basename(item.source)
    except (BadRequest, ValueError) as error:
        item = replace(item, source=row_source, version="unreadable", fault=str(error))
    return item


def _media(row: dict[str, Any]) -> bytes | str:
    """The row's bytes if it has any, and otherwise its first path or URL."""
    cells = [(name, row.get(name)) for name in tables.MEDIA_COLUMNS]
    if any(name in row for name in tables.TYPED_COLUMNS):
        cells = [(name, value) for name, value in cells if name != "source"]
    # Hugging Face's datasets store an image as its bytes and its path.
    cells = [(name, v.get("bytes") or v.get("path") if isinstance(v, dict) else v) for name, v in cells]
    for column, value in sorted(cells, key=lambda cell: not isinstance(cell[1], bytes)):
        if isinstance(value, bytes) and value:
            return value
        text = value.strip() if isinstance(value, str) else ""
        if text.startswith("data:"):
            return decode_data_url(text)
        if text:
            return decode_data_url(f"data:;base64,{text}") if column == "bytes" else text
    raise BadRequest("the row has no path, URL or bytes.")


def _joined(folder: str, path: str) -> str:
    if folder.startswith(storage.S3) and not path.startswith("/"):
        return storage.S3 + posixpath.normpath(posixpath.join(folder.removeprefix(storage.S3), path))
    return storage.to_uri(path if path.startswith("~/") else posixpath.join(folder, path))


def _with_version(item: Item) -> Item:
    """Looks up the item's file, under other spellings of its path if need be. Embedded bytes are dropped."""
    item.data = None
    if item.is_embedded or item.fault or is_url(item.source):
        return item
    # Windows writes its own separator, and macOS its own form of accents.
    slashed = item.source.replace("\\", "/")
    for source in dict.fromkeys((item.source, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))):
        try:
            item.version = storage.version(storage.stat(source))
        except (OSError, ValueError):
            item.version = storage.MISSING
        if item.version != storage.MISSING:
            if source != item.source:
                depth = len(re.split(r"[/\\]", item.name))
                item.source = source
                item.name = "/".join(source.split("/")[-depth:])
            break
    return item
