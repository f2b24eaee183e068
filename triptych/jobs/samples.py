"""A job's rows as a trainer's samples: a text, whether it was cut off, and the manifest's own columns."""

import json
import math
from collections.abc import Callable, Iterator

from triptych.jobs.cells import output_names
from triptych.jobs.folder import JobFolder
from triptych.jobs.job import Row

# Hugging Face's folder datasets make the first two, and take any column with such an ending for a file's path.
_MEDIA_FIELDS = ("image", "video", "file_name", "file_names")
_PATH_ENDINGS = ("_file_name", "_file_names")


def is_truncated(row: Row) -> bool:
    return row.get("finish_reason") == "length"


def is_exported(row: Row, drop_truncated: bool) -> bool:
    return row["status"] == "ok" and not (drop_truncated and is_truncated(row))


class Samples:
    def __init__(self, folder: JobFolder, drop_truncated: bool) -> None:
        self._folder = folder
        self._drop_truncated = drop_truncated
        own = folder.own_columns.names
        reserved = ["text", "truncated", *_MEDIA_FIELDS, *(name for name in own if name.endswith(_PATH_ENDINGS))]
        self._names = output_names(["row", *own] if own else [], reserved)
        self.field_names = ["text", "truncated", *self._names.values()]

    def sorted_by(self, key: Callable[[Row], str]) -> Iterator[Row]:
        return (row for row in self._folder.rows_in_order(key) if is_exported(row, self._drop_truncated))

    def fields(self, row: Row) -> Row:
        own = {new: row[name] for name, new in self._names.items()}
        return {"text": row[self._folder.job.text_files.column], "truncated": is_truncated(row), **own}


def json_line(fields: Row) -> bytes:
    """JSON has no NaN, which pandas writes for an empty cell. Dates and decimals become text."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}
    return json.dumps(finite, default=str).encode() + b"\n"
