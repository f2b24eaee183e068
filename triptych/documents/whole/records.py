"""Pages as text, for a job's rows and a batch's progress, and a file that holds a long document's pages."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from pydantic import TypeAdapter

from triptych.errors import BadRequest
from triptych.text.page import Page

_FORMAT_VERSION = 1
_PAGE = TypeAdapter(Page)
_MAX_BYTES_IN_MEMORY = 2**18


def to_record(page: Page) -> str:
    """It leaves out images and confidence scores."""
    blocks = tuple(replace(block, image=None, scores=()) for block in page.blocks)
    fields = _PAGE.dump_python(replace(page, blocks=blocks, image=None), exclude_defaults=True, warnings=False)
    return json.dumps({"format_version": _FORMAT_VERSION, "page": fields}, default=float, separators=(",", ":"))


def from_record(record: str | bytes) -> Page:
    stored = json.loads(record)
    if stored["format_version"] != _FORMAT_VERSION:
        raise BadRequest(f"a stored page has format version {stored['format_version']}, which needs a newer Triptych.")
    return _PAGE.validate_python(stored["page"])


class PageSpool:
    """Takes records in any order, and gives the pages in order, any number of times. Only one page is in memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115 (`close` closes it)
        self._offsets: dict[int, int] = {}

    def add(self, index: int, record: str) -> None:
        self._offsets[index] = self._file.seek(0, os.SEEK_END)
        self._file.write(f"{record}\n".encode())

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Page]:
        for index in sorted(self._offsets):
            self._file.seek(self._offsets[index])
            yield from_record(self._file.readline())

    def close(self) -> None:
        self._file.close()
