"""Finds tables: those that the tags name, those with a grid of rules, and those that only their alignment shows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from triptych.documents.layer.formulas import EQUATION_NUMBER, is_formula
from triptych.documents.layer.geometry import EM, Rect, clusters, union
from triptych.documents.layer.graphics import Graphics
from triptych.documents.layer.lines import Line, build_lines, joined, rows_of
from triptych.documents.layer.parts import Table, TableCell
from triptych.documents.layer.table_grid import Column, build_table, cell_rows, find_columns
from triptych.documents.layer.tags import TaggedCell
from triptych.documents.layer.words import Word

CAPTION = re.compile(
    r"(?i)\W?(fig(ure|ura)?|tab(le|elle|leau|la)?|abb(ildung)?|listing|chart|exhibit|algorithm|[表図图표]|그림)\.? ?"
    r"([A-Z]?\d+([.-]\d+)*|[IVX]+\b)(?P<end>[.:\]\u2013\u2014|]| [-\u2013\u2014|]|$)?"
)
# A box with more lines than this frames a part of the page, and is no cell.
_MAX_CELL_LINES = 14


def tagged_tables(words: list[Word]) -> tuple[list[Table], list[Word]]:
    """Returns the tables, and the other words. Tags that disagree with the page, or only lay it out, are ignored."""
    by_table: defaultdict[int, defaultdict[TaggedCell, list[Word]]] = defaultdict(lambda: defaultdict(list))
    for word in words:
        if word.tag and word.tag.cell:
            by_table[word.tag.cell.table][word.tag.cell].append(word)
    tables = [table for cells in by_table.values() if (table := _from_tags(cells))]
    used = {word for table in tables for line in table.lines for word in line.words}
    return tables, [word for word in words if word not in used]


def ruled_tables(lines: list[Line], graphics: Graphics) -> tuple[list[Table], list[Line]]:
    """Returns the tables that have vertical rules between their columns, and the other lines."""
    tables = []
    for rules in _connected(graphics.horizontal, graphics.vertical):
        grid = union(rules)
        inside = [line for line in lines if grid.holds_centre(line.box)]
        if len(inside) < 3 or not _is_grid(rules, grid, inside):
            continue
        if len(rows_of(inside)) == 1 and all(len(line.text) == 1 for line in inside):
            # A form's field with a box for each character.
            whole = joined(inside)
            word = replace(whole.words[0], text=whole.text.replace(" ", ""), box=whole.ink)
            lines = [line for line in lines if line not in inside] + [Line([word])]
            continue
        table = build_table(inside, graphics, grid)
        num_rows = max(cell.row + cell.rows for cell in table.cells)
        num_columns = max(cell.column + cell.columns for cell in table.cells)
        is_filled = len(table.cells) >= 0.2 * num_rows * num_columns
        is_chart = any(grid.holds_centre(shape) and shape.area > 0.1 * grid.area for shape in graphics.shapes)
        if num_columns > 1 and is_filled and not is_chart and not _lays_out_page(table.cells):
            tables.append(table)
            lines = [line for line in lines if not grid.holds_centre(line.box)]
    return tables, lines


def aligned_tables(lines: Sequence[Line], graphics: Graphics) -> list[Table | Line]:
    """Takes the lines of one column of the page. Returns its tables, and a line for each other row, from the top."""
    rows = [[joined(row)] if _is_one_line(row) else row for row in cell_rows(_split_after_numbers(lines))]
    parts: list[Table | Line] = []
    start = 0
    while start < len(rows):
        end = _table_end(rows, start, graphics.horizontal)
        if not _is_table(rows[start:end]):
            parts.append(joined(rows[start]))
            start += 1
            continue
        taken = [line for row in rows[start:end] for line in row]
        while parts and isinstance(parts[-1], Line) and _is_top_of_table(parts[-1], taken, graphics):
            taken.append(parts[-1])
            parts.pop()
        parts.append(build_table(taken, graphics))
        start = end
    return parts


def _from_tags(words_by_cell: dict[TaggedCell, list[Word]]) -> Table | None:
    row_numbers = {row: number for number, row in enumerate(sorted({cell.row for cell in words_by_cell}))}
    cells: list[TableCell] = []
    taken: set[tuple[int, int]] = set()
    for row, number in row_numbers.items():
        by_position = {cell.position: cell for cell in words_by_cell if cell.row == row}
        column = 0
        for position in range(max(by_position) + 1):
            while (number, column) in taken:
                column += 1
            if tagged := by_position.get(position):
                lines = [joined(each) for each in rows_of(build_lines(words_by_cell[tagged]))]
                cell = TableCell(lines, number, column, min(tagged.rows, len(row_numbers) - number), tagged.columns)
                taken.update(
                    (number + down, column + across) for down in range(cell.rows) for across in range(cell.columns)
                )
                cells.append(cell)
            else:
                column += 1
    boxes = {cell: union(line.box for line in cell.lines) for cell in cells}
    lefts: defaultdict[int, list[float]] = defaultdict(list)
    rights: defaultdict[int, list[float]] = defaultdict(list)
    for cell, box in boxes.items():
        lefts[cell.column].append(box.left)
        rights[cell.column + cell.columns].append(box.right)
    # Each column must begin where those before it have ended. A tree may leave out empty cells, which shifts the rest.
    is_aligned = all(max(rights[column]) <= min(lefts[column]) + 1 for column in lefts.keys() & rights.keys())
    if len(row_numbers) < 2 or len(lefts) < 2 or not is_aligned or _lays_out_page(cells) or _is_labelled_values(cells):
        return None
    return Table(union(boxes.values()), cells)


def _is_labelled_values(cells: list[TableCell]) -> bool:
    return all(cell.column < 2 and (cell.column or cell.lines[-1].text.endswith(":")) for cell in cells)


def _lays_out_page(cells: list[TableCell]) -> bool:
    has_heading = any(word.tag and word.tag.heading_level for c in cells for line in c.lines for word in line.words[:1])
    return has_heading or any(sum(line.is_long for line in cell.lines) > _MAX_CELL_LINES for cell in cells)


def _connected(horizontal: list[Rect], vertical: list[Rect]) -> list[list[Rect]]:
    """The groups of rules that touch each other, the smallest first."""
    if not vertical or len(horizontal) * len(vertical) > 1_000_000:
        return []
    groups: list[list[Rect]] = []
    group_of: dict[Rect, list[Rect]] = {}
    for rule in vertical:
        group = [rule]
        for other in horizontal:
            if rule.touches(other, 2.5) and group_of.get(other) is not group:
                members = group_of.get(other, [other])
                groups = [each for each in groups if each is not members]
                group += members
                group_of.update(dict.fromkeys(members, group))
        groups.append(group)
    # A double rule parts a table's groups by a hair.
    near = clusters([union(group) for group in groups], 3)
    flat = [indices for indices in near if not _is_nested([union(groups[index]) for index in indices])]
    apart = [[index] for indices in near if indices not in flat for index in indices]
    merged = [[rule for index in indices for rule in groups[index]] for indices in flat + apart]
    return sorted(merged, key=lambda rules: union(rules).area)


def _is_nested(boxes: list[Rect]) -> bool:
    largest = max(boxes, key=lambda box: box.area)
    return any(box is not largest and box.area and box.share_inside(largest.padded(-4, -4)) > 0.99 for box in boxes)


def _is_grid(rules: list[Rect], grid: Rect, lines: list[Line]) -> bool:
    inner = grid.padded(-0.6 * EM, -0.6 * EM)
    has_columns = any(not rule.width and inner.left < rule.left < inner.right for rule in rules)
    has_rows = any(not rule.height and inner.top < rule.top < inner.bottom for rule in rules)
    return has_columns and (has_rows or sum(line.is_long for line in lines) < len(lines) / 2)


def _split_after_numbers(lines: Sequence[Line]) -> list[Line]:
    """In a spreadsheet, a number at its cell's right edge nearly touches the text of the next cell.

    That text begins exactly where lines in other rows do.
    """
    starts = {round(line.box.left, 1) for line in lines}
    split = []
    for line in lines:
        first, *rest = line.tokens
        is_parted = (
            rest and re.match(r"(?![A-Z]{3}$)[^\W\d]", rest[0][0].text) and not line.is_long and not line.is_marker
        )
        if is_parted and Line(first).is_number and round(rest[0][0].box.left, 1) in starts:
            split += [Line(first), Line(word for token in rest for word in token)]
        else:
            split.append(line)
    return split


def _is_one_line(row: list[Line]) -> bool:
    """Code, a formula with its number, and a loosely justified line all have wide gaps that part no cells."""
    if len(row) == 1:
        return False
    if all(line.is_monospace for line in row) and re.search(r"[=;{}]|\w\(|\s(#|//)", joined(row).text):
        return True
    if EQUATION_NUMBER.fullmatch(row[-1].text) and is_formula(joined(row[:-1])):
        return True
    gaps = [other.box.left - one.box.right for one, other in pairwise(row)]
    words = joined(row).text.split()
    is_prose = sum(word[0].islower() for word in words) > 0.6 * len(words) and not any(line.is_number for line in row)
    inner = [b[0].box.left - a[-1].box.right for line in row for a, b in pairwise(line.tokens)]
    is_even = min(inner) > 0.45 * max(gaps) if inner else max(gaps) - min(gaps) < 0.5
    return is_prose and is_even and max(gaps) < 3 * EM


def _table_end(rows: list[list[Line]], start: int, rules: list[Rect]) -> int:
    """Where the run of rows with common columns ends."""
    if len(rows[start]) < 2:
        return start
    end = start + 1
    columns = find_columns(rows[start:end])
    widest_gap = 0.0
    for index in range(start + 1, len(rows)):
        row = rows[index]
        box = union(line.box for line in row)
        gap = box.top - max(line.box.bottom for line in rows[index - 1])
        is_boxed = _between_rules(rows[start], row, rules)
        is_far = gap > (3 * EM if is_boxed or index == start + 1 else max(widest_gap + 0.9 * EM, 1.2 * EM))
        if is_far or CAPTION.match(row[0].text) or (index - end > 6 and not is_boxed):
            break
        crossing = [line for line in row if sum(column.overlaps(line) for column in columns) > 1]
        if len(row) > 1:
            is_misfit = bool(crossing) or _shares_a_column(row, columns)
            if is_misfit and not is_boxed and gap > (EM if index == start + 1 else widest_gap + 0.5 * EM):
                break
            end = index + 1
            widest_gap = max(widest_gap, gap)
            if index < start + (40 if is_misfit else 8):
                columns = find_columns(rows[start:end])
        elif _is_prose_or_heading(row[0], rows[start], bool(crossing), is_boxed):
            break
        elif end == index and not crossing and _is_wrapped(row[0], rows[index - 1], columns, gap, widest_gap, is_boxed):
            end = index + 1
    return end


def _shares_a_column(row: list[Line], columns: list[Column]) -> bool:
    return any(sum(map(column.overlaps, row)) > 1 for column in columns)


def _between_rules(first: list[Line], row: list[Line], rules: list[Rect]) -> bool:
    """Whether rules of one width stand close under the first row, or over it, and also somewhere under this row."""
    box = union(line.box for line in [*first, *row])
    wide = [rule for rule in rules if rule.left < box.left + 2 and rule.right > box.right - 2]
    tops = [rule for rule in wide if abs(rule.y - first[0].box.y) < 3 * EM and rule.y < row[0].baseline]
    below = [rule for rule in wide if 0 < rule.y - row[0].baseline < 30 * EM]
    return any(abs(top.left - rule.left) + abs(top.right - rule.right) < 3 for top in tops for rule in below)


def _is_prose_or_heading(line: Line, first: list[Line], is_crossing: bool, is_boxed: bool) -> bool:
    if line.size > 1.12 * max(each.size for each in first):
        return True
    width = first[-1].box.right - first[0].box.left
    return is_crossing and line.is_long and (not is_boxed or line.box.width > 0.8 * width)


def _is_wrapped(
    line: Line, above: list[Line], columns: list[Column], gap: float, widest_gap: float, is_boxed: bool
) -> bool:
    """Whether a lone line goes on a cell of the row above."""
    if gap > 0.6 * EM or not any(column.overlaps(line) for column in columns):
        return False
    is_tight = gap < widest_gap - 0.1 * EM
    return is_boxed or is_tight or line.text[0].islower() or line.box.left > columns[0].right or len(above) == 1


def _is_table(rows: list[list[Line]]) -> bool:
    full = [row for row in rows if len(row) > 1]
    if len(full) < 2:
        return False
    columns = find_columns(full)
    uses = [sum(any(map(column.overlaps, row)) for row in full) for column in columns]
    if sum(use >= 2 for use in uses) < 2 or all(is_formula(line) for row in full for line in row):
        return False
    if len(columns) == 2:
        return len(full) >= 3 and not all(row[0].text.endswith(":") for row in full)
    return True


def _is_top_of_table(line: Line, lines: list[Line], graphics: Graphics) -> bool:
    """A heading over some of the columns, or the first line of a wrapped one, stands alone in its row."""
    box = union(each.box for each in lines)
    if (
        box.top - line.box.bottom > 1.2 * EM
        or CAPTION.match(line.text)
        or not box.padded(EM, 3 * EM).holds_centre(line.box)
    ):
        return False
    if box.top < line.box.bottom - 1:
        return True
    wide = [rule for rule in graphics.horizontal if rule.x_overlap(box) > 0.9 * box.width]
    if any(line.baseline < rule.y < box.top + 2 for rule in wide):
        return False
    is_under_rule = any(0 < line.box.top - rule.y < 1.2 * EM and rule.width < box.width + 4 * EM for rule in wide)
    first_column = find_columns(rows_of(lines))[0]
    is_over_columns = line.box.left > first_column.right and box.top - line.box.bottom < 0.8 * EM and not line.is_long
    return is_under_rule or is_over_columns
