"""Detects from a page's pixels, without a model, whether it is blank, which way is up, and where it has text."""

import numpy as np
from PIL import Image

from triptych.types import Box

# A parser reads a font of this size well.
LETTER_PIXELS = 20
# In pixels: the longer side at which a page is analysed, and the pieces in which it is.
_PAGE_SIDE = 1600
_CELL = 16
_BLOCK = 96
_STRIP = 256
# In grey levels of 255. Show-through and the grain of paper stay below this, and pencil is above it.
_CONTRAST = 36
# A cell with fewer pixels of ink holds only dust.
_MIN_INK_PIXELS = 16


def find_ink(page: Image.Image, longest_side: int = _PAGE_SIDE) -> np.ndarray:
    """True where a pixel stands out from the paper around it, darker or lighter, at about 150 dpi for A4."""
    grey = page.convert("L")
    shrink = longest_side / max(grey.size)
    if shrink < 0.8:
        grey = grey.resize([max(round(side * shrink), 1) for side in grey.size], Image.Resampling.BOX)
    pixels = np.asarray(grey)
    padded = np.pad(pixels, [(0, -side % (2 * _CELL)) for side in pixels.shape], mode="edge")
    cells = _blocks(padded[::4, ::4], _CELL // 2)
    paper = np.median(cells.reshape(*cells.shape[:2], -1), axis=2).astype(np.uint8)
    smooth = Image.fromarray(paper).resize(padded.shape[::-1], Image.Resampling.BILINEAR)
    return (np.abs(padded.astype(np.int16) - np.asarray(smooth)) > _CONTRAST)[: len(pixels), : pixels.shape[1]]


def is_blank(ink: np.ndarray) -> bool:
    """Specks of dust do not count, and nor does the margin, where scans have shadows."""
    margin = min(ink.shape) // 50
    inner = ink[margin : len(ink) - margin, margin : ink.shape[1] - margin]
    padded = np.pad(inner, [(0, -side % _CELL) for side in inner.shape])
    return bool(_blocks(padded, _CELL).sum((2, 3)).max() < _MIN_INK_PIXELS)


def likely_rotations(ink: np.ndarray) -> tuple[int, ...]:
    """The rotations that may set the text upright, likeliest first, in steps of 90 degrees anticlockwise."""
    is_sideways = _banding(ink) * 1.3 < _banding(ink.T)
    if is_sideways:
        return (3, 1, 0) if _ascender_score(np.rot90(ink)) < 0 else (1, 3, 0)
    score = _ascender_score(ink)
    if score > 2:
        return (0,)
    return (2, 0) if score < -2 else (0, 2)


def find_text(ink: np.ndarray) -> list[Box]:
    """Pieces of upright lines of text, as fractions of the image. Each is a low band of strokes in clear space."""
    height, width = ink.shape
    edges = np.pad(ink[:, 1:] ^ ink[:, :-1], [(2, 2), (0, -(width - 1) % _BLOCK)])
    strips = edges.reshape(len(edges), -1, _BLOCK)
    boxes = []
    for number, counts in enumerate(strips.sum(2).T):
        bands = np.flatnonzero(np.diff(counts >= 5, prepend=False, append=False)).reshape(-1, 2)
        for top, bottom in bands.tolist():
            is_clear = counts[max(top - 6, 0) : top].min() <= 2 and counts[bottom : bottom + 6].min() <= 2
            # A line of small letters has more strokes across than one of large letters.
            if 5 <= bottom - top <= 48 and is_clear and counts[top:bottom].mean() * (bottom - top) ** 0.5 >= 30:
                left, right = np.flatnonzero(strips[top:bottom, number].any(0))[[0, -1]] + number * _BLOCK
                boxes.append((int(left) / width, (top - 2) / height, (int(right) + 1) / width, (bottom - 2) / height))
    return boxes


def find_drawn_text(picture: Image.Image) -> list[Box]:
    """`find_text` for a picture, whose letters may be large, and whose grass or gravel must not count."""
    boxes = []
    grey = picture.convert("L")
    for image in (grey, grey.reduce(3)) if min(grey.size) > 60 else (grey,):
        pixels = np.asarray(image)
        for box in find_text(find_ink(image, max(image.size))):
            left, top, right, bottom = np.multiply(box, image.size * 2).round().astype(int)
            around = pixels[max(top - 4, 0) : bottom + 4, left:right].astype(np.int16)
            if (np.abs(around - np.median(around)) < 10).mean() > 0.5:
                boxes.append(box)
    return boxes if len(boxes) > 1 else []


def _blocks(values: np.ndarray, side: int) -> np.ndarray:
    """[rows, columns, side, side]. A remainder that does not fill a block is left out."""
    rows, columns = len(values) // side, values.shape[1] // side
    return values[: rows * side, : columns * side].reshape(rows, side, columns, side).swapaxes(1, 2)


def _banding(ink: np.ndarray) -> float:
    """How much the ink lies in horizontal bands, as lines of text do."""
    padded = np.pad(ink, [(0, -side % _BLOCK) for side in ink.shape])
    # Only the edges of strokes count, so that ruled lines and filled areas have no effect.
    edges = padded ^ np.roll(padded, 1, axis=1)
    rows = _blocks(edges, _BLOCK).sum(3)
    return float((np.sqrt(rows).std(2)).sum())


def _ascender_score(ink: np.ndarray) -> float:
    """Upright text has more ascenders than descenders. Returns how surely this page does, in standard errors."""
    votes = []
    core_shares = []
    edges = ink[:, 1:] ^ ink[:, :-1]
    for left in range(0, edges.shape[1], _STRIP // 2):
        profile = edges[:, left : left + _STRIP].sum(1)
        bounds = np.flatnonzero(np.diff(profile > 0, prepend=False, append=False)).reshape(-1, 2)
        for top, bottom in bounds[(np.diff(bounds)[:, 0] >= 7)]:
            line = profile[top:bottom]
            core = np.flatnonzero(line >= line.max() * 0.45)
            above, below = line[: core[0]].sum(), line[core[-1] + 1 :].sum()
            if line.max() >= 10:
                core_shares.append((core[-1] - core[0] + 1) / len(line))
                if abs(above - below) > 0.02 * line.sum():
                    votes.append(1 if above > below else -1)
    # Chinese, Japanese and Korean letters fill their lines, and have no ascenders to go by.
    if votes and np.median(core_shares) > 0.76:
        return 0
    return sum(votes) / max(len(votes), 1) ** 0.5
