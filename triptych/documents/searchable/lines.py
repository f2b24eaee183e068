"""Finds the lines of text in a box of a page's ink, also on a skewed scan. Lengths are in pixels."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from triptych.types import Box

# Up to three degrees either way. Of equally good ones, the first wins.
_SLOPES = sorted(np.linspace(-0.052, 0.052, 27).round(3).tolist(), key=abs)
# A parser's box may cut off the edges of letters.
_MARGIN = 4
_MIN_LINE_HEIGHT = 4
# As a multiple of the line's height. A narrower gap is between two letters.
_WORD_GAP = 0.2


@dataclass(frozen=True)
class InkLine:
    """Its lower edge is at `bottom + slope * x`. `pieces` are the left and right ends of its ink between spaces."""

    bottom: float
    height: float
    slope: float
    pieces: tuple[tuple[float, float], ...]

    @property
    def ink_width(self) -> float:
        return sum(right - left for left, right in self.pieces)


def find_lines(ink: np.ndarray, box: Box) -> list[InkLine]:
    left, top = (max(round(edge) - _MARGIN, 0) for edge in box[:2])
    right, bottom = (round(edge) + _MARGIN for edge in box[2:])
    ys, xs = np.nonzero(ink[top:bottom, left:right])
    if not len(ys):
        return []
    ys = ys + top
    xs = xs + left
    slope = max(_SLOPES, key=lambda each: _sharpness(ys - each * xs))
    # The ink, sheared so that its lines are level.
    rows = np.round(ys - slope * xs).astype(int)
    first_row = rows.min()
    level = np.zeros((rows.max() - first_row + 1, right - left), bool)
    level[rows - first_row, xs - left] = True
    level = _without_rules(level)
    bands = _bands(level.sum(1))
    if not bands:
        return []
    usual_height = float(np.percentile([end - start for start, end in bands], 75))
    lines = []
    for start, end in bands:
        # A much lower band is a row of accents, or the edge of a line outside the box.
        if end - start >= max(0.45 * usual_height, _MIN_LINE_HEIGHT):
            pieces = _runs(level[start:end].max(0), _WORD_GAP * usual_height) + left
            lines.append(InkLine(float(first_row + end), end - start, slope, tuple(map(tuple, pieces.tolist()))))
    return lines


def _sharpness(rows: np.ndarray) -> float:
    """It is highest when the ink is gathered in few rows."""
    return float(np.square(np.bincount(np.round(rows - rows.min()).astype(int))).sum())


def _without_rules(ink: np.ndarray) -> np.ndarray:
    """Erases a table's ruled lines: straight runs of ink that are far longer than any letter's stroke."""
    cleaned = ink.copy()
    for view, source in ((cleaned, ink), (cleaned.T, ink.T)):
        # A rule on a scan wavers by a pixel.
        thick = source | np.roll(source, 1, 0) | np.roll(source, -1, 0)
        shortest = max(0.5 * source.shape[1], 80)
        for row in np.flatnonzero(thick.sum(1) >= shortest):
            for start, end in _runs(thick[row], 1):
                if end - start >= shortest:
                    view[row, start:end] = False
    return cleaned


def _bands(profile: np.ndarray) -> list[tuple[int, int]]:
    """The rows that each line begins and ends at. Lines whose ascenders and descenders touch are cut between them."""
    bands: list[tuple[int, int]] = []
    for start, end in _runs(profile > 0.01 * profile.max(), 1).tolist():
        part = profile[start:end]
        cores = _runs(part > 0.12 * part.max(), 2)
        heights = cores[:, 1] - cores[:, 0]
        cores = cores[heights >= max(0.5 * heights.max(), min(_MIN_LINE_HEIGHT, heights.max()))]
        cuts = [start + above + int(part[above:below].argmin()) for (_, above), (below, _) in pairwise(cores.tolist())]
        bands += pairwise([start, *cuts, end])
    return bands


def _runs(is_set: np.ndarray, min_gap: float) -> np.ndarray:
    """[runs, 2]: where each run of true values starts and ends. Runs with less than `min_gap` between them are one."""
    runs = np.flatnonzero(np.diff(is_set, prepend=False, append=False)).reshape(-1, 2)
    if not len(runs):
        return runs
    is_gap = runs[1:, 0] - runs[:-1, 1] >= min_gap
    return np.stack([runs[np.r_[True, is_gap], 0], runs[np.r_[is_gap, True], 1]], 1)
