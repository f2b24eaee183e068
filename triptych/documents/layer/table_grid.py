"""Works out a table's columns, rows and spans from its lines of text and whatever rules it has."""

import re
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.graphics import Graphics
from triptych.documents.layer.lines import BULLET, Line, joined, rows_of
from triptych.documents.layer.parts import Table, TableCell

_CURRENCY = re.compile("[$€£¥₹]")


@dataclass
class Column:
    left: float
    right: float

    def overlaps(self, line: Line) -> bool:
        return line.box.left < self.right and self.left < line.box.right


def cell_rows(lines: Sequence[Line]) -> list[list[Line]]:
    """Like `rows_of`, but a bullet, or a currency sign at a cell's left edge, is joined to the text after it."""
    rows = []
    for row in rows_of(lines):
        merged = [row[0]]
        for line in row[1:]:
            last = merged[-1]
            gap = line.box.left - last.box.right
            is_bullet = BULLET.fullmatch(last.text) and last.text not in "-\u2013\u2014✓✔" and gap < 3 * EM
            is_numbered = last.is_marker and len(row) == 2 and gap < 3.5 * EM
            if is_bullet or is_numbered or gap < 0 or (_CURRENCY.fullmatch(last.text) and line.is_number):
                merged[-1] = joined([last, line])
            else:
                merged.append(line)
        rows.append(merged)
    return rows


def find_columns(rows: Sequence[list[Line]]) -> list[Column]:
    """The fullest rows set the columns. A line that lies in several of them spans them, and changes none."""
    columns: list[Column] = []
    for row in sorted(rows, key=lambda row: (-len(row), sum(line.box.width for line in row))):
        for line in row:
            hits = [column for column in columns if column.overlaps(line)]
            is_heading = row is rows[0] and len(row) < len(columns) - 1
            if is_heading and not _is_outside(line, columns):
                continue
            if len(hits) == 1 and (len(row) > 1 or abs(hits[0].left - line.box.left) < EM):
                hits[0].left = min(hits[0].left, line.box.left)
                hits[0].right = max(hits[0].right, line.box.right)
            elif not hits and (len(row) > 1 or not columns or _is_outside(line, columns)):
                columns.append(Column(line.box.left, line.box.right))
    columns.sort(key=lambda column: column.left)
    merged = columns[:1]
    for column in columns[1:]:
        # A heading that is aligned otherwise than its values is no column of its own.
        pair = (merged[-1], column)
        uses = [[any(map(each.overlaps, row)) for row in rows] for each in pair]
        is_shared = any(sum(any(each.overlaps(line) for each in pair) for line in row) > 1 for row in rows)
        is_heading_alone = any(sum(use) == 1 and use.index(True) < 2 for use in uses)
        is_bridged = any(line.is_number and all(each.overlaps(line) for each in pair) for row in rows for line in row)
        if not is_shared and (is_bridged or (is_heading_alone and len(rows) > 3)):
            merged[-1].right = column.right
        else:
            merged.append(column)
    return merged


def build_table(lines: Sequence[Line], graphics: Graphics, grid: Rect | None = None) -> Table:
    """`grid` is the bounds of the table's rules, if it has vertical ones."""
    box = grid or union(line.box for line in lines)
    vertical = [rule for rule in graphics.vertical if grid and rule.touches(grid.padded(-2, -2))]
    edges = _column_edges(lines, vertical, box)
    rows = [_split_at_edges(row, edges.between) for row in _rows(lines, edges.ruled)]
    rules = [rule for rule in graphics.horizontal if rule.touches(box.padded(-2, 0))]
    shades = [fill for fill in graphics.fills if fill.touches(box) and fill.height > 0.8 * EM]
    groups = _group_rows(rows, edges, rules, shades)

    cells: list[TableCell] = []
    for number, group in enumerate(groups):
        cells += _row_cells(number, [line for row in group for line in row], edges, vertical, rules)
    if not edges.ruled:
        _centre_headings(cells, edges.columns)
    cells = _span_rows(cells, groups, edges, rules, is_grid=grid is not None)
    if sum(line.is_right_to_left for line in lines) > sum(not line.is_number for line in lines) / 2:
        for cell in cells:
            cell.column = len(edges.columns) - cell.column - cell.columns
    straddling = [cell for cell in cells if cell.columns > 1 and cell.row > 1 and not _is_alone(cell, cells)]
    return Table(box, cells, doubtful=not grid and len(straddling) > max(0.2 * len(cells), 3))


@dataclass(frozen=True)
class _Edges:
    """`between` has the x between each two columns, and `ruled` those of them at which a rule stands."""

    columns: list[Column]
    between: list[float]
    ruled: list[float]

    def span(self, line: Line) -> range:
        hits = [index for index, column in enumerate(self.columns) if column.overlaps(line)]
        nearest = bisect(self.between, line.box.x)
        return range(hits[0], hits[-1] + 1) if hits else range(nearest, nearest + 1)


def _is_outside(line: Line, columns: list[Column]) -> bool:
    return line.box.right < min(c.left for c in columns) or line.box.left > max(c.right for c in columns)


def _is_alone(cell: TableCell, cells: list[TableCell]) -> bool:
    return sum(other.row == cell.row for other in cells) <= 2


def _rows(lines: Sequence[Line], ruled: Sequence[float]) -> list[list[Line]]:
    """Text is joined only within the space between two vertical rules."""
    pieces: list[Line] = []
    for index in range(len(ruled) + 1):
        pieces += [each for row in cell_rows([li for li in lines if bisect(ruled, li.box.x) == index]) for each in row]
    return rows_of(pieces)


def _column_edges(lines: Sequence[Line], vertical: list[Rect], box: Rect) -> _Edges:
    ruled: list[float] = []
    for x in sorted(rule.left for rule in vertical):
        if x - (ruled[-1] if ruled else box.left) > 0.6 * EM and box.right - x > 0.6 * EM:
            ruled.append(x)
    if not ruled:
        columns = find_columns(cell_rows(lines))
    else:
        columns = []
        for left, right in pairwise([box.left, *ruled, box.right]):
            rows = cell_rows([line for line in lines if left - 1 < line.box.left and line.box.right < right + 1])
            # Some tables rule off only groups of columns.
            is_group = sum(len(row) > 1 for row in rows) >= max(0.6 * len(rows), 2)
            inner = find_columns(rows) if is_group else []
            columns += inner if len(inner) > 1 else [Column(left + 1.5, right - 1.5)]
    between = [
        next((x for x in ruled if one.right - 2 <= x <= other.left + 2), (one.right + other.left) / 2)
        for one, other in pairwise(columns)
    ]
    return _Edges(columns, between, ruled)


def _split_at_edges(row: list[Line], between: list[float]) -> list[Line]:
    """Two cells that nearly touch were taken for one line. Their gap is wider than a space, and near an edge."""
    split = []
    for line in row:
        start = 0
        for index, (one, other) in enumerate(pairwise(line.words), start=1):
            is_wide = other.box.left - one.box.right > 0.42 * line.size
            if is_wide and any(
                one.box.right - EM < x < other.box.left + EM and line.box.left < x < line.box.right for x in between
            ):
                split.append(Line(line.words[start:index]))
                start = index
        split.append(Line(line.words[start:]) if start else line)
    return split


def _group_rows(rows: list[list[Line]], edges: _Edges, rules: list[Rect], shades: list[Rect]) -> list[list[list[Line]]]:
    """Groups the rows of text into the table's rows, in which cells may have several lines."""
    baselines = [median(line.baseline for line in row) for row in rows]
    pitches = [below - above for above, below in pairwise(baselines)]
    dividers = [*rules, *(Rect(fill.left, y, fill.right, y) for fill in shades for y in (fill.top, fill.bottom))]
    divided = [_is_divided(above, below, dividers) for above, below in pairwise(rows)]
    # If most rows have a rule or a change of shade, then text with none between is in one row.
    is_ruled = sum(divided) >= 2 and sum(divided[1:-1]) >= max((len(divided) - 2) / 5, 1)
    is_ruled |= bool(edges.ruled) and any(divided) and len(rows) <= 5
    full = [pitch for pitch, row in zip(pitches, rows[1:], strict=True) if len(row) > len(edges.columns) / 2]
    undivided = [pitch for pitch, has_divider in zip(pitches, divided, strict=True) if not has_divider]
    row_pitch = median(full) if full else median(undivided or [EM])

    groups = [[rows[0]]]
    for index, row in enumerate(rows[1:]):
        current = [line for each in groups[-1] for line in each]
        if divided[index] or _has_new_values(current, row, edges):
            is_new = True
        elif is_ruled or _is_small_print(row, current) or pitches[index] < 0.85 * max(line.size for line in row):
            is_new = False
        elif pitches[index] > 1.62 * max(line.size for line in [*row, *rows[index]]):
            is_new = not (
                row[0].text[0].islower() and pitches[index] < 1.02 * row_pitch and _continues(current, row, edges)
            )
        elif pitches[index] < 0.88 * row_pitch:
            is_new = _is_full(row, edges) and _is_full(current, edges) and not _continues(current, row, edges)
        else:
            is_new = not _continues(current, row, edges)
        if is_new:
            groups.append([])
        groups[-1].append(row)
    return groups


def _is_small_print(row: list[Line], current: list[Line]) -> bool:
    return len(row) == 1 and row[0].size < 0.85 * max(line.size for line in current)


def _is_full(lines: list[Line], edges: _Edges) -> bool:
    return len({column for line in lines for column in edges.span(line)}) == len(edges.columns)


def _is_divided(above: list[Line], below: list[Line], dividers: list[Rect]) -> bool:
    """A rule that only underlines a word divides nothing."""
    top = median(line.baseline for line in above)
    bottom = median(line.baseline - 0.05 * line.size for line in below)
    for divider in dividers:
        if top - 0.5 * EM < divider.y < bottom:
            over = [line for line in above if line.box.x_overlap(divider) > 0 and line.baseline < divider.y + 1]
            under = [line for line in below if line.box.x_overlap(divider) > 0]
            is_underline = len(over) == 1 and divider.width < over[0].box.width + 2 and divider.y - top < 0.25 * EM
            if (over or under) and not is_underline and divider.y > top - 1:
                return True
    return False


def _has_new_values(current: list[Line], row: list[Line], edges: _Edges) -> bool:
    """Whether the row has numbers under those that the table's current row has already."""
    numeric = {edges.span(line).start for line in current if line.is_number}
    repeated = sum(line.is_number and edges.span(line).start in numeric for line in row)
    return repeated > 0 and repeated >= len(row) / 3


def _continues(current: list[Line], row: list[Line], edges: _Edges) -> bool:
    """Whether evenly spaced text looks like the further lines of wrapped cells."""
    last_in = {edges.span(line).start: line for line in current}
    spans = [edges.span(line) for line in row]
    if any(line.is_number for line in row) and not any(line.is_number for line in current) and len(current) > 1:
        return False
    if all(span.start not in last_in for span in spans):
        # The values of a wrapped cell may stand beside its last line.
        return len(current) == 1 and not current[0].is_bold
    for line, span in zip(row, spans, strict=True):
        above = last_in.get(span.start)
        if above is None:
            if not (len(current) == 1 and row[0].text[0].islower()):
                return False
            continue
        if above.is_number or above.is_bold != line.is_bold or len(span) > len(edges.span(above)):
            return False
        column = edges.columns[span.start]
        first_word = line.tokens[0][-1].box.right - line.box.left
        is_wrapped = above.box.width + first_word > column.right - column.left and " " in above.text
        is_partial = len(row) < len(last_in)
        if not (
            is_partial and (line.text[0].islower() or line.size < 0.9 * above.size or is_wrapped or span.start > 0)
        ):
            return line.text[0].islower() and is_wrapped and len(current) == 1
    return True


def _row_cells(
    number: int, lines: list[Line], edges: _Edges, vertical: list[Rect], rules: list[Rect]
) -> list[TableCell]:
    """Lines whose columns overlap share a cell."""
    spans = {line: edges.span(line) for line in lines}
    taken = {column for span in spans.values() for column in span}
    cells: list[TableCell] = []
    for line in sorted(lines, key=lambda line: spans[line].start):
        span = _widened(line, spans[line], taken, edges, vertical, rules)
        taken.update(span)
        last = cells[-1] if cells else None
        if last and span.start < last.column + last.columns:
            last.lines.append(line)
            last.columns = max(last.columns, span.stop - last.column)
        else:
            cells.append(TableCell([line], number, span.start, columns=len(span)))
    for cell in cells:
        cell.lines = [joined(row) for row in rows_of(cell.lines)]
    return cells


def _widened(line: Line, span: range, taken: set[int], edges: _Edges, vertical: list[Rect], rules: list[Rect]) -> range:
    """A cell reaches into empty columns where a vertical rule is missing, or as far as a short rule under it."""
    under = [r for r in rules if 0 < r.y - line.baseline < EM and r.left < line.box.left and line.box.right < r.right]
    short = [rule for rule in under if rule.left > edges.columns[0].right or rule.right < edges.columns[-1].left]

    def may_enter(column: int, edge: float) -> bool:
        if column in taken:
            return False
        if edge in edges.ruled:
            return not any(abs(r.left - edge) < 0.6 * EM and r.top < line.box.y < r.bottom for r in vertical)
        centre = (edges.columns[column].left + edges.columns[column].right) / 2
        return not line.is_number and any(r.left < centre < r.right and abs(r.x - line.box.x) < 2 * EM for r in short)

    start = span.start
    stop = span.stop
    while start > 0 and may_enter(start - 1, edges.between[start - 1]):
        start -= 1
    while stop < len(edges.columns) and may_enter(stop, edges.between[stop - 1]):
        stop += 1
    return range(start, stop)


def _centre_headings(cells: list[TableCell], columns: list[Column]) -> None:
    """A heading in the first row, or alone in its row, spans the empty columns that it is centred over."""
    for cell in cells:
        row = [each for each in cells if each.row == cell.row and each is not cell]
        if (cell.row and row) or cell.column == 0 or cell.lines[0].is_number:
            continue
        first = max((each.column + each.columns for each in row if each.column < cell.column), default=0)
        stop = min((each.column for each in row if each.column > cell.column), default=len(columns))
        x = cell.lines[0].box.x
        spans = [
            range(a, b) for a in range(first, cell.column + 1) for b in range(cell.column + cell.columns, stop + 1)
        ]
        errors = {span: abs((columns[span[0]].left + columns[span[-1]].right) / 2 - x) for span in spans}
        # A heading may also stand at the left or the right of a single column.
        own = columns[cell.column]
        is_own = min(abs(own.left - cell.lines[0].box.left), abs(own.right - cell.lines[0].box.right)) < 1
        best = min(spans, key=lambda span: errors[span] - 0.1 * EM * len(span))
        if errors[best] < 2.5 * EM and not is_own:
            cell.column = best.start
            cell.columns = len(best)


def _span_rows(
    cells: list[TableCell], groups: list[list[list[Line]]], edges: _Edges, rules: list[Rect], is_grid: bool
) -> list[TableCell]:
    """A cell spans two rows if the rule between them skips its column, or if its text stands between them."""
    extents = [[line for row in group for line in row] for group in groups]
    places = {(cell.row, column): cell for cell in cells for column in range(cell.column, cell.column + cell.columns)}
    for row, (above, below) in enumerate(pairwise(extents)):
        top = median(line.baseline for line in above) - 1
        bottom = median(line.baseline for line in below)
        between = [rule for rule in rules if top < rule.y < bottom - 0.4 * EM]
        for index, column in enumerate(edges.columns):
            upper = places.get((row, index))
            lower = places.get((row + 1, index))
            centre = (column.left + column.right) / 2
            if any(rule.left < centre < rule.right for rule in between) or upper is lower is not None:
                continue
            is_open = bool(between) and (is_grid or row == 0)
            if upper and not lower:
                is_between = any(line.baseline > max(top + 0.4 * EM, bottom - EM) for line in upper.lines[:1])
                joins = is_open or is_between
            elif upper and lower:
                is_aligned = (upper.column, upper.columns) == (lower.column, lower.columns)
                joins = (
                    is_open
                    and is_aligned
                    and not any(li.is_number for li in upper.lines[-1:] if lower.lines[0].is_number)
                )
            else:
                joins = is_open and (lower is not None or is_grid)
            if joins:
                _join_down(places, upper or TableCell([], row, index), lower, row)
    return [cell for cell in dict.fromkeys(places.values()) if cell.lines]


def _join_down(places: dict[tuple[int, int], TableCell], upper: TableCell, lower: TableCell | None, row: int) -> None:
    if lower and not upper.lines:
        upper.column = lower.column
        upper.columns = lower.columns
    columns = range(upper.column, upper.column + upper.columns)
    wanted = [(each, column) for each in range(upper.row, row + 2) for column in columns]
    # A span is a rectangle, so it cannot grow around another cell.
    if any(places.get(place) not in (None, upper, lower) and places[place].lines for place in wanted):
        return
    upper.rows = row + 2 - upper.row
    upper.lines += lower.lines if lower else []
    places.update(dict.fromkeys(wanted, upper))
