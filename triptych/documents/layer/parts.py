"""What a page is made of once its tables and figures are found."""

from dataclasses import dataclass, field

from triptych.documents.layer.geometry import Rect
from triptych.documents.layer.lines import Line


@dataclass(eq=False)
class TableCell:
    lines: list[Line]
    row: int
    column: int
    rows: int = 1
    columns: int = 1


@dataclass(eq=False)
class Table:
    """A table is `doubtful` if much of its text fits none of its columns."""

    box: Rect
    cells: list[TableCell]
    doubtful: bool = False

    @property
    def lines(self) -> list[Line]:
        return [line for cell in self.cells for line in cell.lines]


@dataclass(eq=False)
class Figure:
    """`lines` are its labels in the text layer. `drawn_text` is where it seems to have text that the layer lacks.

    If `is_lettering`, it is no picture, but text whose letters are drawn as shapes.
    """

    box: Rect
    lines: list[Line] = field(default_factory=list)
    drawn_text: Rect | None = None
    is_lettering: bool = False


Part = Line | Table | Figure
