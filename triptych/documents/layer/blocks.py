"""Turns a page's paragraphs, tables and figures into blocks, and marks what a model should read."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from triptych.documents.layer.formulas import needs_model
from triptych.documents.layer.geometry import EM, Frame, Rect, union
from triptych.documents.layer.inline import InlineWriter
from triptych.documents.layer.latex import to_latex
from triptych.documents.layer.lines import BULLET, Line, joined, rows_of
from triptych.documents.layer.paragraphs import SENTENCE_END, Paragraph, marker, without_equation_number
from triptych.documents.layer.parts import Figure, Table
from triptych.text.page import UNKNOWN, Block, Cell, HeadingFont, Label
from triptych.types import Crop, CropKind

# A parser reads letters of this size best.
_PIXELS_PER_EM = 22
# More rows than this are found as a table without help from another page.
_MAX_STRAY_ROWS = 2


class BlockWriter:
    """`crops` has, by a block's index, the part of the page that a model should read for it."""

    def __init__(self, frame: Frame, inline: InlineWriter) -> None:
        self.blocks: list[Block] = []
        self.crops: dict[int, Crop] = {}
        self._frame = frame
        self._inline = inline
        # The left edges of the open lists' markers, from the outermost.
        self._indents: list[float] = []
        self._previous: Paragraph | None = None

    def add_margin(self, label: Label, lines: Sequence[Line]) -> None:
        for line in sorted(lines, key=lambda line: (round(line.baseline / EM), line.box.left)):
            self._add(label, line.box, self._inline.markdown([line]).replace(UNKNOWN, ""))

    def add_table(self, table: Table) -> None:
        cells = [Cell(self._inline.cell_text(c.lines), c.row, c.column, c.rows, c.columns) for c in table.cells]
        taken = {
            (c.row + down, c.column + across) for c in cells for down in range(c.rows) for across in range(c.columns)
        }
        num_rows, num_columns = (max(axis) + 1 for axis in zip(*taken, strict=True))
        cells += [
            Cell("", row, column)
            for row in range(num_rows)
            for column in range(num_columns)
            if (row, column) not in taken
        ]
        self._add("table", table.box, cells=tuple(sorted(cells, key=lambda cell: (cell.row, cell.column))))
        has_bold_header = _is_bold(table, 0) and not _is_bold(table, min(2, num_rows - 1))
        spans = self._column_spans(table, num_columns)
        self.blocks[-1] = replace(self.blocks[-1], has_bold_header=has_bold_header, column_spans=spans)
        if table.doubtful or any(UNKNOWN in cell.text for cell in cells):
            self._crop("text", table.box.padded(3, 3), median(line.size for line in table.lines))

    def add_figure(self, figure: Figure) -> None:
        self._add("text" if figure.is_lettering else "picture", figure.box, UNKNOWN if figure.is_lettering else "")
        if figure.drawn_text:
            self._crop("text", figure.drawn_text, EM)
        if figure.lines:
            text = "\n".join(self._inline.markdown([joined(row)]) for row in rows_of(figure.lines))
            self._add("text", union(line.box for line in figure.lines), text)

    def add_paragraph(self, paragraph: Paragraph) -> None:
        previous = self._previous
        lines = paragraph.lines
        if paragraph.label == "formula":
            self._add_formula(lines[0])
            return
        if paragraph.label == "code":
            self._add("code", paragraph.box, _code(lines))
        elif paragraph.label == "list_item":
            self._add_list_item(paragraph)
        else:
            text = self._inline.markdown(lines, None if paragraph.level else paragraph.right_edge)
            self._add(paragraph.label, paragraph.box, text, "#" * paragraph.level)
            if paragraph.level:
                self.blocks[-1] = replace(self.blocks[-1], font=self._font(lines[0]))
            if previous and _runs_on(previous, paragraph):
                self.blocks[-1] = replace(self.blocks[-1], continues=True)
        if paragraph.label in ("text", "heading") and len(lines) <= _MAX_STRAY_ROWS and not self._frame.rotation:
            phrases = tuple(map(self._phrases, lines))
            if all(len(each) > 1 for each in phrases):
                self.blocks[-1] = replace(self.blocks[-1], phrases=phrases)
        self._previous = paragraph
        if UNKNOWN in self.blocks[-1].text:
            unsound = [line for line in lines if UNKNOWN in line.text]
            self._crop(
                "text", union(box for line in unsound for box in (line.box, line.ink)).padded(3, 0.5), lines[0].size
            )

    def _column_spans(self, table: Table, num_columns: int) -> tuple[tuple[float, float], ...]:
        columns = [
            [line.box for cell in table.cells if (cell.column, cell.columns) == (column, 1) for line in cell.lines]
            for column in range(num_columns)
        ]
        if self._frame.rotation or not all(columns):
            return ()
        return tuple(self._edges(union(boxes)) for boxes in columns)

    def _phrases(self, line: Line) -> tuple[tuple[str, float, float], ...]:
        groups = [[line.words[0]]]
        for before, word in pairwise(line.words):
            if word.box.left - before.box.right > line.size:
                groups.append([])
            groups[-1].append(word)
        if len(groups) == 1:
            return ()
        return tuple((self._inline.cell_text([each]), *self._edges(each.box)) for each in map(Line, groups))

    def _edges(self, rect: Rect) -> tuple[float, float]:
        left, _, right, _ = self._frame.box(rect)
        return left, right

    def _font(self, line: Line) -> HeadingFont:
        tag = line.words[-1].tag
        is_italic = all(word.font.italic for word in line.words if word.text.isalpha())
        # Sizes are rounded to a quarter of a point, so that one style has one size on every page.
        size = round(4 * line.size / self._frame.scale) / 4
        return HeadingFont(size, line.is_bold, is_italic, is_tagged=bool(tag and tag.heading_level))

    def _add_list_item(self, paragraph: Paragraph) -> None:
        first = paragraph.lines[0]
        own = marker(first)
        text = self._inline.markdown(paragraph.lines)
        is_number = re.fullmatch(r"\d+[.)]", own)
        if is_number or own == "o" or BULLET.fullmatch(own):
            text = re.sub(rf"^\\?{re.escape(own)}\s*", "", text)
        left = -first.box.right if first.is_right_to_left else first.box.left
        indents = self._indents
        previous = self._previous
        if previous and previous.box.x_overlap(paragraph.box) < 0 and previous.box.top > paragraph.box.top:
            indents = []
        indents = [each for each in indents if each < left - 0.7 * EM]
        self._add("list_item", paragraph.box, text, own if is_number else "-")
        self.blocks[-1] = replace(self.blocks[-1], depth=len(indents))
        self._indents = [*indents, left]

    def _add_formula(self, line: Line) -> None:
        body, number = without_equation_number(line)
        self._add("formula", union([line.box, line.ink]), to_latex(body.words).strip(), number)
        if needs_model(body):
            self._crop("formula", body.ink.padded(3, 1.5), 0.7 * body.size)

    def _add(self, label: Label, rect: Rect, text: str = "", mark: str = "", cells: tuple[Cell, ...] = ()) -> None:
        self.blocks.append(Block(label, self._frame.box(rect), text, mark, cells, source="text_layer"))
        self._indents = []
        self._previous = None

    def _crop(self, kind: CropKind, rect: Rect, letter_size: float) -> None:
        scale = _PIXELS_PER_EM / letter_size * self._frame.scale
        self.crops[len(self.blocks) - 1] = Crop(self._frame.box(rect), kind, scale, self._frame.rotation)


def _is_bold(table: Table, row: int) -> bool:
    lines = [line for cell in table.cells if cell.row == row for line in cell.lines]
    return bool(lines) and all(line.is_bold for line in lines)


def _runs_on(previous: Paragraph, paragraph: Paragraph) -> bool:
    """Whether a paragraph at the top of a column goes on with the last sentence of the column before."""
    last = previous.lines[-1]
    first = paragraph.lines[0]
    are_text = previous.label in ("text", "list_item") and paragraph.label == "text"
    is_new_column = first.box.x_overlap(last.box) < 0 and first.baseline <= last.baseline
    return (
        are_text and is_new_column and last.is_long and not SENTENCE_END.search(last.text) and first.text[0].islower()
    )


def _code(lines: Sequence[Line]) -> str:
    """Indents, aligned spaces and blank lines are taken from the letters' positions."""
    width = median(word.box.width / len(word.text) for line in lines for word in line.words) or 1
    left = min(line.box.left for line in lines)
    pitches = [below.baseline - above.baseline for above, below in pairwise(lines)]
    leading = max(min(pitches, default=1), 0.9 * lines[0].size)
    rows: list[str] = []
    for line, pitch in zip(lines, [0, *pitches], strict=True):
        rows += [""] * (round(pitch / leading) - 1)
        row = ""
        right = left
        for token in line.tokens:
            row += " " * int((token[0].box.left - right) / width + 0.42)
            row += "".join(word.text for word in token)
            right = token[-1].box.right
        rows.append(row)
    return "\n".join(rows)
