"""A manifest's rows, from CSV, TSV, JSONL, Parquet or a plain list, as people save them."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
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

# A row's values by column, or why it has none.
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
        if _has_media(names) or sum(map(bool, names)) > 1:
            return _has_media(names)
    return False


def rows(uri: str) -> Iterator[Row]:
    """Blank rows are left out."""
    try:
        if suffix(uri) == ".parquet":
            yield from _parquet(uri)
            return
        with _open_text(uri) as text:
            if _format(uri) in (".csv", ".tsv"):
                yield from _csv(uri, text)
            elif _format(uri) in (".jsonl", ".ndjson"):
                yield from _jsonl(uri, text)
            else:
                yield from ({"url": line} for line in _entries(text) if _column(line) not in MEDIA_COLUMNS)
    except UnicodeDecodeError:
        raise JobError(f"{uri} is not UTF-8. Save it as UTF-8, which Excel calls 'CSV UTF-8'") from None
    except (OSError, csv.Error, pyarrow.ArrowException, *_GZIP_DAMAGE) as error:
        raise JobError(f"cannot read {uri}: {error}") from None


def _format(uri: str) -> str:
    return suffix(uri.lower().removesuffix(".gz"))


@contextmanager
def _open_text(uri: str, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    with storage.open_file(uri) as file:
        yield io.TextIOWrapper(gzip.GzipFile(fileobj=file) if suffix(uri) == ".gz" else file, encoding, newline="")


def _entries(text: TextIO) -> Iterator[str]:
    """A list's lines, without blank ones and comments."""
    return (line for line in map(str.strip, text) if line and not line.startswith("#"))


def _column(name: str) -> str:
    return "_".join(name.lower().split())


def _has_media(columns: list[str]) -> bool:
    return any(name in MEDIA_COLUMNS for name in columns)


def _check(where: str, columns: list[str]) -> None:
    if not _has_media(columns):
        found = ", ".join(columns)[:200] or "none"
        raise JobError(f"{where} needs a column named one of {', '.join(MEDIA_COLUMNS)}, and has: {found}")
    for name in (*MEDIA_COLUMNS, PROMPT):
        if columns.count(name) > 1:
            raise JobError(f"{where} has two columns named {name}")


def _split_header(uri: str, line: str) -> tuple[str, list[str]]:
    """The delimiter and the columns. A header of one column has the delimiter that the file's suffix implies."""
    splits = []
    for delimiter in "\t,;" if _format(uri) == ".tsv" else ",;\t":
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        splits.append((delimiter, [_column(name) for name in names]))
    return max(splits, key=lambda split: (_has_media(split[1]), len(split[1])))


def _read_header(uri: str, text: TextIO) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its columns. `text` is left at the line after it."""
    lines = ((n, line) for n, line in enumerate(text, start=1) if line.strip(",;\t \r\n") and line[:4] != "sep=")
    number, first = next(lines, (0, ""))
    delimiter, columns = _split_header(uri, first)
    if not _has_media(columns):
        for later, line in islice(lines, _HEAD_LINES):
            names = _split_header(uri, line)[1]
            # A row of data may also have a cell such as "image", but then it has a path or a URL too.
            if _has_media(names) and not any(is_url(name) or suffix(name) for name in names):
                title = first.strip(",;\t \r\n")[:60]
                raise JobError(f"{uri} has a title above its header: {title!r}. Delete the lines before line {later}")
    _check(f"the first row of {uri}", columns)
    return number, delimiter, columns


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


def _csv(uri: str, text: TextIO) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a data: URL.
    skipped, delimiter, columns = _read_header(uri, text)
    if delimiter == "\t" and not _is_quoted_tsv(uri, len(columns)):
        reader = csv.reader(text, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    else:
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                yield f"line {skipped + reader.line_num} has more cells than the header; quote any {delimiter!r}."
            elif any(cell.strip() for cell in cells):
                yield dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise JobError(f"{uri} has a stray or unclosed quote by line {skipped + reader.line_num}: {error}") from None


def _jsonl(uri: str, text: TextIO) -> Iterator[Row]:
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


def _parquet(uri: str) -> Iterator[Row]:
    with storage.open_file(uri) as file:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        names = table.schema_arrow.names
        _check(uri, [_column(name) for name in names])
        wanted = [name for name in names if _column(name) in (*MEDIA_COLUMNS, PROMPT)]
        for batch in table.iter_batches(64, columns=wanted, use_threads=False):
            for row in batch.to_pylist():
                if any(row.values()):
                    yield {_column(name): value for name, value in row.items()}
