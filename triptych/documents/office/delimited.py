"""A CSV file as one page. Its values stay exactly as they are written."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import Any

from triptych.documents.office.inline import Span, to_markdown
from triptych.documents.office.pages import Part, flowing_page
from triptych.documents.office.tables import check_cell_count, filled
from triptych.errors import BadRequest
from triptych.text.page import Cell, Page

# Of those that fit equally well, the first wins: a comma may also be a decimal mark.
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200


def read_csv(text: str) -> list[Page]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    # Excel reads a first line such as sep=; as the name of the delimiter.
    if declared := re.match(r'"?sep=(.)"?\n', text):
        delimiter = declared[1]
        text = text[declared.end() :]
    else:
        delimiter = max(_DELIMITERS, key=lambda each: _even_rows(text, each))
    rows = _rows(text, delimiter, csv.QUOTE_MINIMAL)
    widths = [max(index + 1 for index, value in enumerate(row) if value) for row in rows]
    # Lines above the header that have only a first value are a title, if the table is clearly wider.
    titles = next((index for index, width in enumerate(widths) if width > 1), 0)
    if max(widths, default=0) == 2 and len(rows[0]) > 1:
        titles = 0
    parts = [Part.of("text", to_markdown([Span(row[0])])) for row in rows[:titles]]
    cells = [
        Cell(value, index, column)
        for index, row in enumerate(rows[titles:])
        for column, value in enumerate(row)
        if value
    ]
    return [flowing_page(0, [*parts, Part.of("table", cells=filled(cells))] if cells else [])]


def _even_rows(text: str, delimiter: str) -> int:
    """How many of the first rows this delimiter splits into the same number of values, and into more than one.

    csv.Sniffer fails on a title above the header, and takes decimal commas for delimiters.
    """
    rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter), _SAMPLE_ROWS)
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _rows(text: str, delimiter: str, quoting: Any) -> list[list[str]]:
    """Empty rows are left out."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows = []
    count = 0
    line = 1
    try:
        for row in reader:
            line = reader.line_num + 1
            values = [value.strip() for value in row]
            if any(values):
                rows.append(values)
                count += len(values)
                check_cell_count(count)
    except csv.Error:
        # Spreadsheets quote a TSV file's values as in CSV. Other programs do not, and then a quotation mark is text.
        if delimiter == "\t" and quoting != csv.QUOTE_NONE:
            return _rows(text, delimiter, csv.QUOTE_NONE)
        problem = f"a quoted value in the row at line {line} is not closed, or has text after its closing quote"
        raise BadRequest(f"the CSV file is damaged: {problem}.", "invalid_document") from None
    return rows
