"""The limit on a file's cells, and the whole grid that a table's Markdown needs."""

from collections.abc import Sequence

from triptych.errors import BadRequest
from triptych.text.page import Cell

MAX_CELLS = 500_000


def check_cell_count(count: int) -> None:
    if count > MAX_CELLS:
        raise BadRequest(f"the file has more than {MAX_CELLS:,} cells, which is the limit.", "file_too_large")


def filled(cells: Sequence[Cell]) -> tuple[Cell, ...]:
    """The cells row by row, with an empty one in each place that none of them covers."""
    rows = max(cell.row + cell.rows for cell in cells)
    columns = max(cell.column + cell.columns for cell in cells)
    check_cell_count(rows * columns)
    covered = {
        (row, column)
        for cell in cells
        for row in range(cell.row, cell.row + cell.rows)
        for column in range(cell.column, cell.column + cell.columns)
    }
    empty = [Cell("", row, column) for row in range(rows) for column in range(columns) if (row, column) not in covered]
    return tuple(sorted([*cells, *empty], key=lambda cell: (cell.row, cell.column)))
