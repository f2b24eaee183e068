"""A page break may leave one row of a table alone, which by itself reads as a line of text. This makes it a row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from triptych.documents.whole.tables import num_rows
from triptych.text.page import Block, Cell, Page

_OUTSIDE_BODY = ("header", "footer", "footnote")
# As a share of the page. Rows of one table are this close.
_MAX_GAP = 0.025


def with_stray_rows(pages: Iterable[Page]) -> Iterator[Page]:
    previous = None
    for page in pages:
        if previous and previous.index == page.index - 1:
            before = [block for block in previous.blocks if block.label not in _OUTSIDE_BODY]
            after = [block for block in page.blocks if block.label not in _OUTSIDE_BODY]
            if before and after and before[-1].column_spans:
                page = _with_rows(page, after, before[-1], is_top=True)
            elif before and after and after[0].column_spans:
                previous = _with_rows(previous, before[::-1], after[0], is_top=False)
        if previous:
            yield previous
        previous = page
    if previous:
        yield previous


def _with_rows(page: Page, from_edge: list[Block], table: Block, is_top: bool) -> Page:
    """The blocks at the page's edge that fit the columns of `table`, on the other page, become a table."""
    spans = table.column_spans
    strays = list(takewhile(lambda block: _as_cells(block, spans), from_edge))
    if not strays:
        return page
    parts = [replace(block, cells=_as_cells(block, spans)) for block in (strays if is_top else strays[::-1])]
    replaced = list(strays)
    # Some programs leave a repeated header out of the table's tags.
    following = from_edge[len(strays)] if is_top and len(from_edge) > len(strays) else None
    if following and len(following.column_spans) == len(spans) and following.box[1] - parts[-1].box[3] < _MAX_GAP:
        parts.append(following)
        replaced.append(following)
    cells: list[Cell] = []
    start = 0
    for part in parts:
        cells += [replace(cell, row=cell.row + start) for cell in part.cells]
        start += num_rows(part)
    left = min(block.box[0] for block in (table, *parts))
    right = max(block.box[2] for block in (table, *parts))
    made = Block(
        "table",
        (left, parts[0].box[1], right, parts[-1].box[3]),
        cells=tuple(cells),
        source="text_layer",
        has_bold_header=bool(parts[0].font and parts[0].font.is_bold),
        column_spans=spans,
    )
    blocks = (made if block is strays[0] else block for block in page.blocks)
    return replace(page, blocks=tuple(block for block in blocks if block not in replaced))


def _as_cells(block: Block, spans: Sequence[tuple[float, float]]) -> tuple[Cell, ...]:
    """There are none unless each phrase lies in one column, and each line fills most of the columns."""
    cells = []
    for row, phrases in enumerate(block.phrases):
        texts = [""] * len(spans)
        for text, left, right in phrases:
            columns = [index for index, span in enumerate(spans) if span[0] < right and left < span[1]]
            if len(columns) != 1 or texts[columns[0]]:
                return ()
            texts[columns[0]] = text
        if 2 * len(phrases) <= len(spans):
            return ()
        cells += [Cell(text, row, column) for column, text in enumerate(texts)]
    return tuple(cells)
