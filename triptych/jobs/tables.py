"""A manifest's rows, from CSV, TSV, JSONL, Parquet or a plain list, as people save them."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.items import DOCUMENT_SUFFIXES, VIDEO_SUFFIXES, is_url, suffix

# Beside one of these, `source` says where the file came from, and not where it is.
TYPED_COLUMNS = (
    *("image_path", "video_path", "document_path", "pdf_path", "file_path"),
    *("image_url", "video_url", "document_url", "pdf_url", "file_url"),
)
# In the order in which they are tried. A change of order would give a resumed job other items.
MEDIA_COLUMNS = (
    *("bytes", "path", "file", "file_name", "filename", "image", "video", "document", "url"),
    *TYPED_COLUMNS,
    "source",
)
PROMPT = "prompt"

_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_LIST_SUFFIXES = {".txt", ".list", ".lst", ".urls"}
_GZIP_DAMAGE = gzip.BadGzipFile, EOFError, zlib.error
# How many lines are searched for a header below a title, or for a list's first entry.
_HEAD_LINES = 20

# A row's values by the header's own names, or why it has none.
Row = dict[str, Any] | str


def is_manifest(uri: str) -> bool:
    """A table is known by its suffix. A text file is a list if a URL or a media file's path is near its top."""
    if _format(uri) in _TABLE_SUFFIXES or suffix(uri) == ".parquet":
        return True
    if suffix(uri) not in (*_LIST_SUFFIXES, ".gz"):
        return False
    try:
        # Latin-1 decodes any bytes, so that a list in the wrong encoding is found, and then refused for that.
        with _open_text(uri, "latin-1") as text:
            head = text.read(2**16).replace("\0", "").lstrip("\xef\xbb\xbf\xff\xfe")
    except _GZIP_DAMAGE as error:
        raise JobError(f"cannot read {uri}: {error}") from None
    media = DOCUMENT_SUFFIXES | VIDEO_SUFFIXES
    lines = list(islice(_entries(io.StringIO(head, newline="")), _HEAD_LINES))
    return not lines or any(is_url(line) or line.startswith(storage.S3) or suffix(line) in media for line in lines)


def names_files(uri: str) -> bool:
    """Whether a CSV or TSV file has a manifest's header near its top, in any encoding."""
    with _open_text(uri, "latin-1") as text:
        head = text.read(2**16).replace("\0", "").lstrip("\xef\xbb\xbf\xff\xfe")
    lines = [line for line in head.splitlines() if line.strip(",;\t ") and line[:4] != "sep="]
    headers = [_split_header(uri, line)[1] for line in lines[:_HEAD_LINES]]
    # A header comes after a title of one cell, and never after another header.
    for names in headers:
        if _has_any(names) or sum(map(bool, names)) > 1:
            return _has_any(names)
    return False


def rows(uri: str, known: Collection[str] = MEDIA_COLUMNS) -> Iterator[Row]:
    """The header must have one of the `known` columns. A text file's blank rows are left out."""
    try:
        if suffix(uri) == ".parquet":
            yield from _parquet(uri, known)
            return
        with _open_text(uri) as text:
            if _format(uri) in (".csv", ".tsv"):
                yield from _csv(uri, text, known)
            elif _format(uri) in (".jsonl", ".ndjson"):
                yield from _jsonl(uri, text, known)
            else:
                yield from ({"url": line} for line in _entries(text) if column_key(line) not in MEDIA_COLUMNS)
    except UnicodeDecodeError:
        raise JobError(f"{uri} is not UTF-8. Save it as UTF-8, which Excel calls 'CSV UTF-8'") from None
    except (OSError, csv.Error, pyarrow.ArrowException, *_GZIP_DAMAGE) as error:
        raise JobError(f"cannot read {uri}: {error}") from None


def column_types(uri: str) -> pyarrow.Schema | None:
    """Only Parquet declares them."""
    if suffix(uri) != ".parquet":
        return None
    with storage.open_file(uri) as file:
        return pyarrow.parquet.read_schema(file)


def has_header(uri: str) -> bool:
    """Whether all rows have the same columns. In JSONL, a row may leave some out."""
    return _format(uri) not in (".jsonl", ".ndjson")


@lru_cache(4096)
def column_key(name: str) -> str:
    """The form in which a header's name is compared with a job's."""
    return "_".join(name.lower().split())


def _format(uri: str) -> str:
    return suffix(uri.lower().removesuffix(".gz"))


@contextmanager
def _open_text(uri: str, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    with storage.open_file(uri) as file:
        yield io.TextIOWrapper(gzip.GzipFile(fileobj=file) if suffix(uri) == ".gz" else file, encoding, newline="")


def _entries(text: TextIO) -> Iterator[str]:
    """A list's lines, without blank ones and comments."""
    return (line for line in map(str.strip, text) if line and not line.startswith("#"))


def _has_any(names: list[str], known: Collection[str] = MEDIA_COLUMNS) -> bool:
    return any(column_key(name) in known for name in names)


def _check(where: str, names: list[str], known: Collection[str]) -> None:
    columns = [column_key(name) for name in names]
    if not _has_any(columns, known):
        found = ", ".join(columns)[:200] or "none"
        raise JobError(f"{where} needs a column named one of {', '.join(known)}, and has: {found}")
    for name in (*known, PROMPT):
        if columns.count(name) > 1:
            raise JobError(f"{where} has two columns named {name}")


def _split_header(uri: str, line: str, known: Collection[str] = MEDIA_COLUMNS) -> tuple[str, list[str]]:
    """The delimiter and the columns. A header of one column has the delimiter that the file's suffix implies."""
    splits = []
    for delimiter in "\t,;" if _format(uri) == ".tsv" else ",;\t":
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        splits.append((delimiter, [name.strip() for name in names]))
    return max(splits, key=lambda split: (_has_any(split[1], known), len(split[1])))


def _read_header(uri: str, text: TextIO, known: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its columns. `text` is left at the line after it."""
    lines = ((n, line) for n, line in enumerate(text, start=1) if line.strip(",;\t \r\n") and line[:4] != "sep=")
    number, first = next(lines, (0, ""))
    delimiter, columns = _split_header(uri, first, known)
    if not _has_any(columns, known):
        for later, line in islice(lines, _HEAD_LINES):
            names = _split_header(uri, line, known)[1]
            # A row of data may also have a cell such as "image", but then it has a path or a URL too.
            if _has_any(names, known) and not any(is_url(name) or suffix(name) for name in names):
                title = first.strip(",;\t \r\n")[:60]
                raise JobError(f"{uri} has a title above its header: {title!r}. Delete the lines before line {later}")
    _check(f"the first row of {uri}", columns, known)
    return number, delimiter, columns


def _distinct(header: list[str]) -> list[str]:
    """A column that has no name, or an earlier column's name, is named by its position."""
    return [
        name if name and name not in header[:position] else f"{name or 'column'}_{position + 1}"
        for position, name in enumerate(header)
    ]


def _is_quoted_tsv(uri: str, width: int) -> bool:
    """TSV has no quoting, but spreadsheets and pandas write it with CSV's. This says whether all of the file fits that.

    A bare quotation mark either breaks CSV's rules, or pairs with a later one and swallows the cells between them.
    """
    with _open_text(uri) as text:
        try:
            for cells in csv.reader(text, delimiter="\t", skipinitialspace=True, strict=True):
                if any("\t" in cell and (len(cells) < width or _swallows_rows(cell)) for cell in cells):
                    return False
        except csv.Error:
            return False
    return True


def _swallows_rows(cell: str) -> bool:
    """Whether a quoted cell spans lines and holds another row's path or URL."""
    lines = cell.splitlines()
    return len(lines) > 1 and any(is_url(part) or suffix(part) for line in lines for part in line.split("\t"))


def _csv(uri: str, text: TextIO, known: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a data: URL.
    skipped, delimiter, header = _read_header(uri, text, known)
    columns = _distinct(header)
    if delimiter == "\t" and not _is_quoted_tsv(uri, len(columns)):
        reader = csv.reader(text, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                yield f"line {skipped + reader.line_num} has more cells than the header; quote any {delimiter!r}."
            elif any(cell.strip() for cell in cells):
                padded = zip(columns, header, chain(cells, repeat("")), strict=False)
                # A spreadsheet may save empty columns that have no name.
                yield {column: cell.replace("\r\n", "\n") for column, name, cell in padded if name or cell}
    except csv.Error as error:
        raise JobError(f"{uri} has a stray or unclosed quote by line {skipped + reader.line_num}: {error}") from None


def _jsonl(uri: str, text: TextIO, known: Collection[str]) -> Iterator[Row]:
    first = True
    for number, line in enumerate(text, start=1):
        if not line.strip():
            continue
        try:
            row: Row = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            row = f"line {number} is not a JSON object."
        # Later faults cost one row each. One in the first row means that the file is something else.
        if first and isinstance(row, str):
            raise JobError(f"{uri}: {row} JSONL has one object on each line")
        if first:
            _check(f"the first row of {uri}", list(row), known)
        first = False
        yield row


def _parquet(uri: str, known: Collection[str]) -> Iterator[Row]:
    with storage.open_file(uri) as file:
        # Without a buffer size, a whole row group is read at once.
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        _check(uri, table.schema_arrow.names, known)
        for batch in table.iter_batches(64, use_threads=False):
            yield from batch.to_pylist()
