"""Finds running headers and footers. They are left out of the Markdown, so a place at the edge is not enough."""

import re
from collections.abc import Callable, Sequence

from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.lines import Line, rows_of

# As shares of the page's height.
_TOP_BAND = 0.14
_BOTTOM_BAND = 0.18
_BARE_NUMBER = re.compile(r"[-\u2013\u2014(\[ ]*(\d{1,3}|[ivx]{1,5})[-\u2013\u2014)\] ]*")
_PAGE_NUMBER = re.compile(
    r"(?i)^(page|p\.|seite|página|pagina|slide) ?\d{1,4}\b"
    r"|\b(page|seite|página|pagina|slide) ?\d{1,4}( ?\S{1,3} ?\d+)?$"
    r"|^\d{1,3} ?(/|of) ?\d{1,3}$|^\d{1,3} ?[|·•] |[|·•] ?\d{1,3}$"
)
_AMOUNT = re.compile(r"\d[.,]\d\d(?![\d.])|[$€£¥₹]")
# A date, or a number that is neither a year nor a page's.
_VALUE = re.compile(r"\d[./-]\d{1,2}[./-]\d|\b(?!(19|20)\d\d\b)\d{4,}\b")
_LABEL = re.compile(r"([:#$€£]|\b[A-Z]{3}|\b(?i:no|nr|number|total|subtotal|sum|due|amount|balance|paid|forward)\.?)$")


def find_margins(
    lines: Sequence[Line], page: Rect, is_first_page: bool, is_on_other_page: Callable[[str], bool]
) -> tuple[list[Line], list[Line]]:
    """The header's lines and the footer's.

    A row is one if it has the page's number, or is outside the tags. A line is one if a nearby page has it too. But an
    amount is never left out, and another value only if an earlier page has given it.
    """
    rows = rows_of(line for line in lines if line.words[0].upright)
    is_tagged = any(line.words[0].tag for line in lines)
    margins = []
    for is_top in (True, False):
        found = []
        for row in _outer_rows(rows if is_top else rows[::-1], page, is_top):
            numbers = [line for line in row if _is_page_number(line, row)]
            is_marked = numbers or (is_tagged and not any(line.words[0].tag for line in row))
            for line in row:
                if _AMOUNT.search(line.text):
                    continue
                is_new_heading = is_top and is_first_page and line not in numbers and re.search(r"\d{3}", line.text)
                if _VALUE.search(line.text) or is_new_heading:
                    is_margin = not is_first_page and is_on_other_page(line.text)
                else:
                    is_margin = bool(is_marked) or is_on_other_page(line.text)
                if is_margin:
                    found.append(line)
        margins.append(found)
    return margins[0], margins[1]


def _outer_rows(rows: list[list[Line]], page: Rect, is_top: bool) -> list[list[Line]]:
    """Up to three rows of small text at the page's edge, which a blank band parts from the rest."""
    for count in range(1, min(len(rows), 4)):
        outer = [line for row in rows[:count] for line in row]
        box = union(line.box for line in outer)
        in_band = box.bottom < _TOP_BAND * page.height if is_top else box.top > (1 - _BOTTOM_BAND) * page.height
        if not in_band or _are_table_rows(rows[count - 1], rows[count]) or any(line.size > 1.25 * EM for line in outer):
            break
        gap = -box.y_overlap(union(line.box for line in rows[count]))
        is_lone_number = len(outer) == 1 and _BARE_NUMBER.fullmatch(outer[0].text) and abs(box.x - page.x) < 2 * EM
        if gap > 0.9 * EM or (is_lone_number and gap > 0.2 * EM):
            return rows[:count]
    return []


def _are_table_rows(row: list[Line], other: list[Line]) -> bool:
    """A table's header comes again on each page, as a running header does. But it has cells under its own."""
    aligned = [line for line in row if sum(line.box.x_overlap(each.box) > 0 for each in other) == 1]
    is_near = abs(row[0].baseline - other[0].baseline) < 2.5 * row[0].size
    has_numbers = any(line.is_number and not _BARE_NUMBER.fullmatch(line.text) for line in (*row, *other))
    return is_near and len(other) > 2 and len(aligned) > 2 and (has_numbers or len(aligned) > 3)


def _is_page_number(line: Line, row: list[Line]) -> bool:
    """A bare number could also be a total, or a value after its label."""
    if _PAGE_NUMBER.search(line.text):
        return len(line.text) < 90
    before = row[: row.index(line)]
    is_value = before and _LABEL.search(before[-1].text)
    return bool(_BARE_NUMBER.fullmatch(line.text)) and not is_value and sum(each.is_number for each in row) <= 1
