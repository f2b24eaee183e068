"""What a page's pixels say before any model sees them: whether it is blank, and which way is up."""

import numpy as np
from PIL import Image

_SIDE, _CELL, _BLOCK, _STRIP = 1600, 16, 96, 256
# Of 255. Show-through and the grain of paper stay below this, and pencil is above it.
_CONTRAST = 36
_LEAST_INK = 16


def find_ink(page: Image.Image) -> np.ndarray:
    """True where a pixel stands out from the paper around it, darker or lighter, at about 150 dpi for A4."""
    grey = page.convert("L")
    if (shrink := _SIDE / max(grey.size)) < 0.8:
        grey = grey.resize([max(round(side * shrink), 1) for side in grey.size], Image.Resampling.BOX)
    pixels = np.asarray(grey)
    padded = np.pad(pixels, [(0, -side % (2 * _CELL)) for side in pixels.shape], mode="edge")
    cells = _blocks(padded[::4, ::4], _CELL // 2)
    paper = np.median(cells.reshape(*cells.shape[:2], -1), axis=2).astype(np.uint8)
    smooth = Image.fromarray(paper).resize(padded.shape[::-1], Image.Resampling.BILINEAR)
    return (np.abs(padded.astype(np.int16) - np.asarray(smooth)) > _CONTRAST)[: len(pixels), : pixels.shape[1]]


def is_blank(ink: np.ndarray) -> bool:
    """Specks of dust do not count, and nor does the rim, where scans have shadows."""
    rim = min(ink.shape) // 50
    inner = ink[rim : len(ink) - rim, rim : ink.shape[1] - rim]
    padded = np.pad(inner, [(0, -side % _CELL) for side in inner.shape])
    return bool(_blocks(padded, _CELL).sum((2, 3)).max() < _LEAST_INK)


def likely_rotations(ink: np.ndarray) -> tuple[int, ...]:
    """Quarter turns anticlockwise that may set the text upright, the likeliest first. Only (0,) if it plainly is."""
    across, down = _banding(ink), _banding(ink.T)
    first = 0 if across * 1.3 >= down else 1
    rising = _rising(np.rot90(ink, first))
    if first == 0 and rising > 2:
        return (0,)
    rotations = (first + 2, first) if rising < (-2 if first == 0 else 0) else (first, first + 2)
    return rotations + (0,) * first


def _blocks(values: np.ndarray, side: int) -> np.ndarray:
    """[rows, columns, side, side]. What does not fill a block is left out."""
    rows, columns = len(values) // side, values.shape[1] // side
    return values[: rows * side, : columns * side].reshape(rows, side, columns, side).swapaxes(1, 2)


def _banding(ink: np.ndarray) -> float:
    """How much the ink lies in horizontal bands, as lines of text do."""
    padded = np.pad(ink, [(0, -side % _BLOCK) for side in ink.shape])
    # Edges of strokes, so that rules and filled areas count for nothing.
    edges = padded ^ np.roll(padded, 1, axis=1)
    rows = _blocks(edges, _BLOCK).sum(3)
    return float((np.sqrt(rows).std(2)).sum())


def _rising(ink: np.ndarray) -> float:
    """More letters rise above a line's core than hang below it. How surely they do here, in standard errors."""
    votes = []
    edges = ink[:, 1:] ^ ink[:, :-1]
    for left in range(0, edges.shape[1], _STRIP // 2):
        profile = edges[:, left : left + _STRIP].sum(1)
        bounds = np.flatnonzero(np.diff(profile > 0, prepend=False, append=False)).reshape(-1, 2)
        for top, bottom in bounds[(np.diff(bounds)[:, 0] >= 7)]:
            line = profile[top:bottom]
            core = np.flatnonzero(line >= line.max() * 0.45)
            above, below = line[: core[0]].sum(), line[core[-1] + 1 :].sum()
            if line.max() >= 10 and abs(above - below) > 0.02 * line.sum():
                votes.append(1 if above > below else -1)
    return sum(votes) / max(len(votes), 1) ** 0.5
