"""Tells whether a table goes on with the table that ended the page before."""

import re
from itertools import groupby

from triptych.text.page import Block, Cell

_VALUE = re.compile(r"\W{0,3}(?:[A-Z]{3} ?)?\W?\d[\d\s.,'\u2019:/-]*[^\W\d]{0,3}\W{0,3}")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(?i)(grand )?total\b|overall\b|gesamt|summe\b")
CONTINUED = re.compile(r"(?i)\b(continued|cont'?d|cont\.|fortsetzung|suite|continuación)\W*$|[续續]")
# As a share of the page's width.
_MAX_SHIFT = 0.06


def rows_of(table: Block) -> list[list[Cell]]:
    """Each row has the cells that begin in it, so it is empty if cells from above cover it."""
    ordered = sorted(table.cells, key=lambda cell: (cell.row, cell.column))
    rows = {row: list(cells) for row, cells in groupby(ordered, lambda cell: cell.row)}
    return [rows.get(row, []) for row in range(num_rows(table))]


def num_rows(table: Block) -> int:
    return max((cell.row + cell.rows for cell in table.cells), default=0)


def num_header_rows(table: Block) -> int:
    """A cell over several columns has those columns' own headings under it."""
    first = [cell for cell in table.cells if cell.row == 0]
    has_groups = len(first) > 1 and any(cell.columns > 1 for cell in first)
    return min(max([1 + has_groups, *(cell.rows for cell in first)]), num_rows(table))


def repeated_rows(first: Block, table: Block) -> int:
    """How many of the table's first rows repeat the header of `first`."""
    pairs = list(zip(rows_of(first), rows_of(table), strict=False))[: num_header_rows(first)]
    count = next((index for index, (one, other) in enumerate(pairs) if _letters(one) != _letters(other)), len(pairs))
    return 0 if any(cell.row < count < cell.row + cell.rows for cell in table.cells) else count


def continues(first: Block, previous: Block, table: Block, fills_page: bool, says_so: bool) -> bool:
    """`first` began the table, and `previous` is its last part so far.

    With `fills_page`, no further row had room under `previous`. With `says_so`, a caption says "continued".
    """
    if not table.cells or _num_columns(table) != _num_columns(previous):
        return False
    if says_so:
        return True
    last_row = rows_of(previous)[-1]
    if last_row and _TOTAL.match(last_row[0].text):
        return False
    if repeated_rows(first, table):
        return fills_page
    # Facing pages have their margins on different sides, so only the widths are compared.
    if abs((table.box[2] - table.box[0]) - (previous.box[2] - previous.box[0])) > _MAX_SHIFT or table.has_bold_header:
        return False
    top_row = rows_of(table)[0]
    values = _value_columns(previous)
    in_values = [cell.text for cell in top_row if cell.column in values and re.search(r"\w", cell.text)]
    if not in_values:
        # Words alone do not tell a header from data, unless the first header stood out and this row does not.
        return fills_page and (first.has_bold_header or bool(values) or _starts_in_lower_case(top_row))
    are_years = len(in_values) > 1 and all(map(_YEAR.fullmatch, in_values))
    is_data = 2 * sum(bool(_VALUE.fullmatch(text)) for text in in_values) > len(in_values) and not are_years
    # A table that has no header of its own, such as a list of fields, may be followed by another like it.
    had_header = not any(_VALUE.fullmatch(cell.text) for cell in rows_of(first)[0] if cell.column in values)
    return is_data and (fills_page or had_header)


def _value_columns(table: Block) -> set[int]:
    """The columns that hold mostly numbers, amounts or dates."""
    body = [cell for cell in table.cells if cell.row or num_rows(table) == 1]
    texts: dict[int, list[str]] = {}
    for cell in body:
        if re.search(r"\w", cell.text):
            texts.setdefault(cell.column, []).append(cell.text)
    return {column for column, each in texts.items() if sum(bool(_VALUE.fullmatch(t)) for t in each) > 0.7 * len(each)}


def _starts_in_lower_case(row: list[Cell]) -> bool:
    return any(cell.text[:1].islower() for cell in row)


def _num_columns(table: Block) -> int:
    return max((cell.column + cell.columns for cell in table.cells), default=0)


def _letters(row: list[Cell]) -> str:
    return "".join("".join(cell.text for cell in row).split()).casefold()
