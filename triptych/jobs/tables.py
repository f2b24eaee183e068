"""A manifest's rows, from CSV, JSONL or Parquet as people save them."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.items import suffix

SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}
# In the order in which they are tried.
MEDIA_COLUMNS = ("bytes", "path", "file", "file_name", "filename", "image", "video", "document", "url", "source")
PROMPT = "prompt"

# A row's values by column, or why it has none.
Row = dict[str, Any] | str


def rows(uri: str) -> Iterator[Row]:
    """Blank rows are left out."""
    try:
        with storage.open_file(uri) as file:
            if suffix(uri) == ".parquet":
                yield from _parquet(uri, file)
            else:
                text = io.TextIOWrapper(io.BufferedReader(file), "utf-8-sig", newline="")
                yield from (_csv if suffix(uri) in (".csv", ".tsv") else _jsonl)(uri, text)
    except UnicodeDecodeError:
        raise JobError(f"{uri} is not UTF-8. Save it as UTF-8, which Excel calls 'CSV UTF-8'") from None
    except (OSError, csv.Error, pyarrow.ArrowException) as error:
        raise JobError(f"cannot read {uri}: {error}") from None


def _column(name: str) -> str:
    return "_".join(name.lower().split())


def _check(where: str, columns: list[str]) -> None:
    if not set(columns) & set(MEDIA_COLUMNS):
        found = ", ".join(columns)[:200] or "none"
        raise JobError(f"{where} needs a column named one of {', '.join(MEDIA_COLUMNS)}, and has: {found}")
    for name in (*MEDIA_COLUMNS, PROMPT):
        if columns.count(name) > 1:
            raise JobError(f"{where} has two columns named {name}")


def _csv(uri: str, text: io.TextIOWrapper) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a data: URL.
    lines = enumerate(text, start=1)
    skipped, header = next(((n, line) for n, line in lines if line.strip(",;\t \r\n") and line[:4] != "sep="), (0, ""))
    delimiter = max(",;\t", key=lambda each: len(next(csv.reader([header], delimiter=each), [])))
    columns = [_column(name) for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])]
    _check(f"the first row of {uri}", columns)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                yield f"line {skipped + reader.line_num} has more cells than the header; quote any {delimiter!r}."
            elif any(cell.strip() for cell in cells):
                yield dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise JobError(f"{uri} has a stray or unclosed quote by line {skipped + reader.line_num}: {error}") from None


def _jsonl(uri: str, text: io.TextIOWrapper) -> Iterator[Row]:
    first = True
    for number, line in enumerate(text, start=1):
        if not line.strip():
            continue
        try:
            row: Row = {_column(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            row = f"line {number} is not a JSON object."
        # Later faults cost one row each. One in the first row means that the file is something else.
        if first and isinstance(row, str):
            raise JobError(f"{uri}: {row} JSONL has one object on each line")
        if first:
            _check(f"the first row of {uri}", list(row))
        first = False
        yield row


def _parquet(uri: str, file: pyarrow.NativeFile) -> Iterator[Row]:
    table = pyarrow.parquet.ParquetFile(file)
    names = table.schema_arrow.names
    _check(uri, [_column(name) for name in names])
    for batch in table.iter_batches(64, columns=[name for name in names if _column(name) in (*MEDIA_COLUMNS, PROMPT)]):
        for row in batch.to_pylist():
            if any(row.values()):
                yield {_column(name): value for name, value in row.items()}
