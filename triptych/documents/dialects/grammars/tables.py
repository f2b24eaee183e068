"""Tables in HTML, in OTSL and in Markdown's pipes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from triptych.documents.dialects.grammars.html_tree import Element
from triptych.documents.dialects.grammars.inline import cell_from_html, cell_from_markdown
from triptych.text.page import Cell

# A writer fills every place that a cell spans, so a span of millions would exhaust its memory.
_MAX_COLUMN_SPAN = 100
OTSL_TAG = re.compile(r"<([felux]cel|nl)>")


def html_cells(table: Element) -> tuple[Cell, ...]:
    """A table inside a cell becomes that cell's text. Text between cells gets a cell of its own."""
    rows = list(_html_rows(table))
    cells = []
    # For each column, the first row that no cell from above reaches.
    free_from: dict[int, int] = {}
    for row, elements in enumerate(rows):
        column = 0
        for element in elements:
            while free_from.get(column, 0) > row:
                column += 1
            row_span = _span(element, "rowspan", len(rows) - row)
            column_span = _span(element, "colspan", _MAX_COLUMN_SPAN)
            # A cell ends where it would run into one from above.
            column_span = next((n for n in range(column_span) if free_from.get(column + n, 0) > row), column_span)
            cells.append(Cell(cell_from_html(element.children), row, column, row_span, column_span))
            free_from |= dict.fromkeys(range(column, column + column_span), row + row_span)
            column += column_span
    return tuple(cells)


def _html_rows(parent: Element) -> Iterator[list[Element]]:
    loose: list[Element] = []
    for child in parent.children:
        if isinstance(child, Element) and child.tag in ("tr", "thead", "tbody", "tfoot"):
            if loose:
                yield loose
            loose = []
            yield from _html_rows(child)
        elif isinstance(child, Element) and child.tag in ("td", "th"):
            loose.append(child)
        elif (isinstance(child, str) or child.tag != "caption") and cell_from_html([child]):
            loose.append(Element("td", children=[child]))
    # A row that cells from above fill has none of its own.
    if loose or parent.tag == "tr":
        yield loose


def _span(cell: Element, name: str, limit: int) -> int:
    digits = re.match(r"\d{1,9}", cell.attributes.get(name, ""))
    return min(max(int(digits[0]), 1), limit) if digits else 1


def otsl_cells(otsl: str) -> tuple[Cell, ...]:
    """<fcel> is a cell, <ecel> an empty one, and <nl> ends a row. <lcel>, <ucel> and <xcel> join left, up and both."""
    before, *pieces = OTSL_TAG.split(re.sub(r"<[a-z]{0,4}\Z", "", otsl))
    rows: list[list[tuple[str, str]]] = [[]]
    for tag, source in [("nl", before), *zip(pieces[::2], pieces[1::2], strict=True)]:
        text = "\n".join(cell_from_markdown(line) for line in source.strip().splitlines())
        if tag == "nl" and rows[-1]:
            rows.append([])
        # Text after any other tag means that the model has left <fcel> out.
        if text or tag != "nl":
            rows[-1].append(("fcel" if text else tag, text))
    cells: list[Cell] = []
    covered: set[tuple[int, int]] = set()
    for row, entries in enumerate(rows):
        for column, (tag, text) in enumerate(entries):
            if (row, column) in covered:
                continue
            cell = Cell(text, row, column)
            while (
                _tags(rows, row, column + cell.columns, 1) == ["lcel"] and (row, column + cell.columns) not in covered
            ):
                cell = replace(cell, columns=cell.columns + 1)
            while tag in ("fcel", "ecel") and _joins_up(_tags(rows, row + cell.rows, column, cell.columns)):
                cell = replace(cell, rows=cell.rows + 1)
            covered.update(product(range(row, row + cell.rows), range(column, column + cell.columns)))
            cells.append(cell)
    return tuple(cells)


def _tags(rows: list[list[tuple[str, str]]], row: int, column: int, count: int) -> list[str]:
    return [tag for tag, _ in rows[row][column : column + count]] if row < len(rows) else []


def _joins_up(tags: list[str]) -> bool:
    return bool(tags) and tags[0] in ("ucel", "xcel") and all(tag in ("ucel", "xcel", "lcel") for tag in tags)


def pipe_cells(table: str) -> tuple[Cell, ...]:
    """Unlike in GitHub's Markdown, a row keeps the cells that it has beyond the header's."""
    header, _, *body = table.strip().splitlines()
    cells = []
    for row, line in enumerate([header, *body]):
        inside = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
        texts = re.split(r"(?<!\\)\|", inside)
        cells += [Cell(cell_from_markdown(text), row, column) for column, text in enumerate(texts)]
    return tuple(cells)
