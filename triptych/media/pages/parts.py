"""Cuts a page that a model cannot take whole, such as a long screenshot or a poster, into parts at its blank bands."""

import numpy as np

from triptych.types import Box

# In pixels of the ink.
_MARGIN = 8
_MIN_INK_PIXELS = 12


def cut_at_blank_bands(ink: np.ndarray, max_side: int) -> list[Box]:
    """The parts that have ink, in reading order, each trimmed to its ink and at most `max_side` pixels a side."""
    height, width = ink.shape
    boxes = []
    waiting = [(0, 0, width, height)]
    while waiting:
        left, top, right, bottom = waiting.pop()
        part = ink[top:bottom, left:right]
        if part.sum() < _MIN_INK_PIXELS:
            continue
        rows = _letter_edges(part)
        columns = _letter_edges(part.T)
        if not rows.any() or not columns.any():
            continue
        first_row, last_row = np.flatnonzero(rows)[[0, -1]]
        first_column, last_column = np.flatnonzero(columns)[[0, -1]]
        rows = rows[first_row : last_row + 1]
        columns = columns[first_column : last_column + 1]
        left, right = left + first_column, left + last_column + 1
        top, bottom = top + first_row, top + last_row + 1
        # Columns are read one after another, so a gutter is cut first. Without one, a title must come off first.
        has_gutter = len(columns) > max_side and not columns[max_side // 4 : max_side].all()
        if len(columns) > max_side and (has_gutter or len(rows) <= max_side):
            cut = left + _best_cut(columns, max_side)
            waiting += [(cut, top, right, bottom), (left, top, cut, bottom)]
        elif len(rows) > max_side:
            cut = top + _best_cut(rows, max_side)
            waiting += [(left, cut, right, bottom), (left, top, right, cut)]
        else:
            corners = np.array([left - _MARGIN, top - _MARGIN, right + _MARGIN, bottom + _MARGIN])
            boxes.append(tuple(np.clip(corners / (width, height, width, height), 0, 1).tolist()))
    return boxes


def _letter_edges(ink: np.ndarray) -> np.ndarray:
    """For each row, its ink, but for that of lines which run down the whole part, such as a frame's."""
    return ink[:, ink.mean(0) < 0.95].sum(1)


def _best_cut(profile: np.ndarray, max_side: int) -> int:
    start = max_side // 4
    window = profile[start:max_side]
    bands = np.flatnonzero(np.diff(window == window.min(), prepend=False, append=False)).reshape(-1, 2)
    # Of bands that are about as wide, the last makes the fewest parts.
    widths = bands[:, 1] - bands[:, 0]
    return start + int(bands[widths >= 0.8 * widths.max()][-1].mean())
