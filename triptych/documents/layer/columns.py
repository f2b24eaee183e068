"""Finds the reading order, by cutting a page at the gutters between its columns.

A gap between a table's columns looks like a gutter. It is told apart by the text beside it, which in a column flows
from line to line, and by the order in which the PDF draws that text, which in a table is row by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from triptych.documents.layer.formulas import EQUATION_NUMBER, is_formula
from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.lines import Line, rows_of
from triptych.documents.layer.parts import Part

_MIN_GUTTER = 0.62 * EM
_MAX_DEPTH = 12
_MANY_PARTS = 500

# The parts that stand beside each other, with no blank band between them across the page.
_Strip = list[Part]


@dataclass(frozen=True)
class _Gutter:
    """It runs through the strips from `start` up to `end`."""

    start: int
    end: int
    left: float
    right: float

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2


def single_columns(parts: Sequence[Part], rules: Sequence[Rect], depth: int = 0) -> list[list[Part]]:
    """Groups of parts in reading order. Each group is read from top to bottom."""
    strips = _strips(parts)
    gutters = _gutters(strips, rules) if depth < _MAX_DEPTH else []
    if len(parts) > _MANY_PARTS:
        # A sheet of numbers has a gap after each column, and testing them all would take minutes.
        long = [line.box for line in _lines(parts) if line.is_long]
        gutters = [each for each in gutters if sum(abs(box.right - each.left) < 3 * EM for box in long) > 2][:20]
    found = [each for gutter in gutters for each in _between_columns(gutter, strips)]
    if not found:
        return [list(parts)] if parts else []
    best = max(found, key=lambda gutter: sum(map(len, strips[gutter.start : gutter.end])))
    above, beside, below = (_flat(strips[a:b]) for a, b in pairwise([0, best.start, best.end, len(strips)]))
    sides = [[part for part in beside if part.box.x < best.x], [part for part in beside if part.box.x >= best.x]]
    if sum(line.is_right_to_left for line in _lines(beside)) > len(_lines(beside)) / 2:
        sides.reverse()
    return [group for each in (above, *sides, below) for group in single_columns(each, rules, depth + 1)]


def _flat(strips: Sequence[_Strip]) -> list[Part]:
    return [part for strip in strips for part in strip]


def _lines(parts: Sequence[Part]) -> list[Line]:
    return [part for part in parts if isinstance(part, Line)]


def _strips(parts: Sequence[Part]) -> list[_Strip]:
    strips: list[_Strip] = []
    bottom = 0.0
    for part in sorted(parts, key=lambda part: part.box.top):
        if not strips or part.box.top > bottom - 1:
            strips.append([])
        strips[-1].append(part)
        bottom = max(bottom, part.box.bottom)
    return strips


def _free(left: float, right: float, boxes: Sequence[Rect]) -> list[tuple[float, float]]:
    """The stretches between `left` and `right` that are clear of the boxes, and wide enough for a gutter."""
    stretches = []
    for box in sorted(boxes):
        stretches.append((left, min(box.left, right)))
        left = max(left, box.right)
    return [(start, end) for start, end in [*stretches, (left, right)] if end - start >= _MIN_GUTTER]


def _gutters(strips: list[_Strip], rules: Sequence[Rect]) -> list[_Gutter]:
    """Each gap inside a strip, extended up and down as far as it stays clear of text and of horizontal rules."""
    boxes = [[part.box for part in strip] for strip in strips]
    bounds = [union(each) for each in boxes]
    # The rules under each strip.
    under = [[rule for rule in rules if one.bottom - 2 < rule.y < other.top + 2] for one, other in pairwise(bounds)]
    gutters: list[_Gutter] = []
    for index, bound in enumerate(bounds):
        for left, right in _free(bound.left, bound.right, boxes[index]):
            if any(each.start <= index < each.end and left <= each.x <= right for each in gutters):
                continue
            reach = [index, index]
            for side, step in ((1, 1), (0, -1)):
                while 0 <= (following := reach[side] + step) < len(strips):
                    stretches = _free(left, right, boxes[following] + under[min(following, reach[side])])
                    if not stretches:
                        break
                    left, right = max(stretches, key=lambda stretch: stretch[1] - stretch[0])
                    reach[side] = following
            gutters.append(_Gutter(reach[0], reach[1] + 1, left, right))
    return gutters


def _between_columns(gutter: _Gutter, strips: list[_Strip]) -> list[_Gutter]:
    """The stretches of the gutter that part columns of the page, and not of a table."""
    whole = _Sides(_flat(strips[gutter.start : gutter.end]), gutter.x)
    if whole.are_interleaved_columns():
        return [gutter]
    found = []
    in_table = False
    cuts = _section_starts(gutter, strips)
    for start, end in pairwise([*cuts, gutter.end]):
        sides = _Sides(_flat(strips[start:end]), gutter.x)
        gap = union(p.box for p in strips[start]).top - union(p.box for p in strips[start - 1]).bottom if start else 0
        in_table = sides.is_one_row() or (in_table and gap < 2 * EM and sides.is_short())
        if not in_table and sides.are_columns():
            found.append(_Gutter(start, end, gutter.left, gutter.right))
    return found


def _section_starts(gutter: _Gutter, strips: list[_Strip]) -> list[int]:
    """A section ends at a blank band if the PDF draws what is above it, on both sides, before what is below.

    It also ends where a new row of cards begins.
    """
    starts = [gutter.start]
    orders = [_orders(strip) for strip in strips[: gutter.end]]
    for index in range(gutter.start + 1, gutter.end):
        gap = min(part.box.top for part in strips[index]) - max(part.box.bottom for part in strips[index - 1])
        if gap < 0.7 * EM:
            continue
        if gap > 1.5 * EM and all(_has_two_headings(strips[each], gutter.x) for each in (starts[-1], index)):
            starts.append(index)
            continue
        above = _flat(strips[starts[-1] : index])
        first_below = min((order for each in orders[index : gutter.end] for order in each), default=0)
        sides = [[part for part in above if (part.box.x < gutter.x) == is_left] for is_left in (True, False)]
        # A picture without labels has no order. The section then goes on if there is more beside it.
        goes_on = len({part.box.x < gutter.x for part in _flat(strips[index : gutter.end])}) > 1
        if all(median(_orders(side)) < first_below if _orders(side) else not goes_on for side in sides if side):
            starts.append(index)
    return starts


def _has_two_headings(strip: _Strip, x: float) -> bool:
    """Each row of a grid of cards begins so."""
    lines = _lines(strip)
    are_headings = all(line.is_bold and line.size > 1.05 * EM for line in lines)
    return are_headings and len(rows_of(lines)) == 1 and len({line.box.x < x for line in lines}) == 2


def _orders(parts: Sequence[Part]) -> list[int]:
    """Formulas are left out, because they may be drawn apart from the text around them."""
    lines = (line for part in parts for line in ([part] if isinstance(part, Line) else part.lines))
    return [line.order for line in lines if not is_formula(line)]


class _Sides:
    """The parts to the left and to the right of a gutter."""

    def __init__(self, parts: Sequence[Part], x: float) -> None:
        self._parts = [[part for part in parts if part.box.x < x], [part for part in parts if part.box.x >= x]]
        self._lines = [_lines(side) for side in self._parts]
        self._rows = [rows_of(side) for side in self._lines]
        drawn = sorted((line for line in _lines(parts) if not is_formula(line)), key=lambda line: line.order)
        self._crossings = sum((one.box.x < x) != (other.box.x < x) for one, other in pairwise(drawn))

    def is_one_row(self) -> bool:
        return self._lines == self._parts and min(map(len, self._rows)) == 1 and max(map(len, self._rows)) <= 3

    def is_short(self) -> bool:
        return self._lines == self._parts and max(map(len, self._rows)) <= 6

    def are_interleaved_columns(self) -> bool:
        """Both sides are prose, though the PDF draws them a line at a time, or in no order."""
        rows = min(map(len, self._rows))
        return (
            rows >= 3 and self._crossings >= 0.8 * rows and all(_flowing(side) >= len(side) / 2 for side in self._lines)
        )

    def are_columns(self) -> bool:
        left, right = self._lines
        if not all(self._parts):
            return False
        if left and all(line.is_marker for line in left) and left == self._parts[0]:
            return False
        if right and all(EQUATION_NUMBER.fullmatch(line.text) for line in right) and right == self._parts[1]:
            return False
        if self._lines != self._parts and min(map(len, self._rows)) <= 1:
            return True
        if min(map(len, self._rows)) < 2 and max(map(len, self._rows)) < 4:
            return False
        has_prose = any(_flowing(side) >= 2 for side in self._lines)
        aligned = self._aligned_share()
        if self._crossings > 2 + (len(left) + len(right)) / 16:
            return has_prose and aligned < 0.3 and all(sum(li.is_long for li in side) > 1 for side in self._lines)
        if aligned < 0.7 or self._lines != self._parts:
            return True
        # Some programs draw a table a column at a time, or a form's labels before its values.
        are_values = any(sum(line.is_number for line in side) > 0.6 * len(side) for side in self._lines)
        are_labels = all(line.text.endswith(":") for line in left)
        is_long_grid = len(self._rows[0]) == len(self._rows[1]) >= 7 and not has_prose and not left[-1].is_long
        return not (are_values or are_labels or is_long_grid)

    def _aligned_share(self) -> float:
        """The share of the shorter side's rows that have a row of the other side on their baseline."""
        short, long = sorted(([row[0].baseline for row in rows] for rows in self._rows), key=len)
        return sum(any(abs(one - other) < 1 for other in long) for one in short) / max(len(short), 1)


def _flowing(lines: list[Line]) -> int:
    """How many lines go on in the line under them, as those of a paragraph do."""
    by_height = sorted(lines, key=lambda line: line.baseline)
    count = 0
    for index, line in enumerate(by_height):
        if line.is_long:
            count += any(
                0.8 < (other.baseline - line.baseline) / line.size < 2.1
                and other.box.x_overlap(line.box) > 0
                and other.text[0].isalpha()
                and not other.text[0].isupper()
                for other in by_height[index + 1 : index + 7]
            )
    return count
