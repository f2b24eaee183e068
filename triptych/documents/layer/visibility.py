"""Finds the glyphs that a viewer shows, by rendering the page with its text and without.

A glyph is visible if the two renderings differ where it stands. That one test covers text that is unpainted, white on
white, covered, clipped, in a hidden optional layer or off the page.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pypdfium2.raw as raw

from triptych.documents.layer.geometry import EM, Frame, Rect
from triptych.documents.layer.glyphs import Glyphs, TextObject

_PIXELS_PER_EM = 18
_MIN_LONGEST_SIDE = 1000
_MAX_PIXELS = 24_000_000
# In levels of 255, in any colour channel. #f0f0f0 on white stays below it.
_CONTRAST = 20
# A glyph is sampled at this many points along each side.
_GRID = 6
# Nobody reads text that is this much smaller than the rest of its page.
_MIN_SIZE = EM / 7
_MAX_STACKED_OBJECTS = 4


class Renderer:
    """Renders a page in its frame, as [height, width, 4]: red, green, blue and padding."""

    def __init__(self, page: Any, frame: Frame) -> None:
        self._page = page
        self._frame = frame
        bounds = frame.page
        scale = max(_PIXELS_PER_EM / EM, _MIN_LONGEST_SIDE / max(bounds))
        # Pixels for each of the frame's units.
        self.scale = min(scale, (_MAX_PIXELS / bounds.area) ** 0.5, 30_000 / max(bounds))

    def render(self, without: Sequence[Any] = ()) -> np.ndarray:
        """`without` are handles of page objects to leave out."""
        with _inactive(without):
            bitmap = self._page.render(
                self.scale * self._frame.scale,
                rotation=-90 * self._frame.rotation % 360,
                rev_byteorder=True,
                prefer_bgrx=True,
            )
        return bitmap.to_numpy()


@dataclass(frozen=True)
class Renderings:
    """The page as it is `shown`, and its `background`, which has all but the text."""

    shown: np.ndarray
    background: np.ndarray
    page: Rect

    def pixel_rects(self, rects: np.ndarray) -> np.ndarray:
        height, width = self.shown.shape[:2]
        return rects * ([width / self.page.width, height / self.page.height] * 2)

    def crop_background(self, rect: Rect) -> np.ndarray:
        left, top, right, bottom = np.maximum(self.pixel_rects(np.array(rect)), 0).round().astype(int)
        return self.background[top:bottom, left:right, :3]

    def sample(self, image: np.ndarray, rects: np.ndarray, grid: int) -> np.ndarray:
        """[rects, grid, grid, 4]: the colours at evenly spaced points. Beyond the page, they are all black."""
        left, top, right, bottom = self.pixel_rects(rects).T[:, :, None]
        steps = (np.arange(grid) + 0.5) / grid
        x = np.floor(left + (right - left) * steps).astype(np.intp)
        y = np.floor(top + (bottom - top) * steps).astype(np.intp)
        height, width = image.shape[:2]
        inside = ((y >= 0) & (y < height))[:, :, None] & ((x >= 0) & (x < width))[:, None]
        # Whole pixels are gathered as 32-bit words, which is several times faster than gathering channels.
        words = image.view(np.uint32).reshape(-1).take(y[:, :, None] * width + x[:, None], mode="clip") * inside
        return words[..., None].view(np.uint8)

    def contrast(self, rects: np.ndarray, grid: int, other: np.ndarray | None = None) -> np.ndarray:
        """[rects, grid, grid]: how far the shown page is from `other`, or from the background."""
        shown = self.sample(self.shown, rects, grid)
        behind = self.sample(self.background if other is None else other, rects, grid)
        return _distance(shown, behind)


def visible_glyphs(glyphs: Glyphs, objects: list[TextObject], renderer: Renderer, renderings: Renderings) -> np.ndarray:
    """True for each glyph that a viewer shows."""
    visible = np.array([each.is_painted for each in objects], bool)[glyphs.object] & (glyphs.size >= _MIN_SIZE)
    visible &= _shows(renderings, glyphs.ink)
    # Where text lies on other text, either may have made the difference. So each is then left out by itself.
    depth = _stacking_depth(glyphs.select(visible), len(objects), renderings.page)
    for level in range(1, depth.max(initial=0) + 1):
        rows = np.flatnonzero(visible & (depth[glyphs.object] == level))
        without = renderer.render([objects[index].handle for index in np.flatnonzero(depth == level)])
        visible[rows] = _shows(renderings, glyphs.ink[rows], without) & _stands_out(
            glyphs.select(rows), objects, renderings
        )
    return visible


def unexplained_text(renderings: Renderings, explained: Sequence[Rect]) -> list[Rect]:
    """Cells of the page in which text is drawn that the layer does not list."""
    step = 3
    cell = 6
    differs = (
        renderings.shown.view(np.uint32)[::step, ::step, 0] != renderings.background.view(np.uint32)[::step, ::step, 0]
    )
    pixels = renderings.pixel_rects(np.array(explained).reshape(-1, 4)) / step
    for left, top, right, bottom in np.maximum(pixels + np.array([-1, -1, 2, 2]), 0).astype(int).tolist():
        differs[top:bottom, left:right] = False
    y, x = np.nonzero(differs)
    colours = [image[y * step, x * step, :3] for image in (renderings.shown, renderings.background)]
    strong = _distance(*colours) > 3 * _CONTRAST
    cells, counts = np.unique(np.stack([x, y], 1)[strong] // cell, axis=0, return_counts=True)
    side = step * cell * renderings.page.width / renderings.shown.shape[1]
    return [Rect(x * side, y * side, (x + 1) * side, (y + 1) * side) for x, y in cells[counts >= 3].tolist()]


def _distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The largest difference in any colour channel."""
    difference = np.maximum(one, other) - np.minimum(one, other)
    return np.maximum(np.maximum(difference[..., 0], difference[..., 1]), difference[..., 2])


def _shows(renderings: Renderings, ink: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
    """The box's edge is not enough, because a neighbour may reach into it."""
    changed = renderings.contrast(ink, _GRID, other) > _CONTRAST
    shows = np.asarray(changed[:, 1:-1, 1:-1].any((1, 2)))
    # A coarse grid can miss thin strokes, as in a bracket or a large hairline letter.
    rows = np.flatnonzero(~shows)
    if len(rows):
        shows[rows] = (renderings.contrast(ink[rows], 20, other) > _CONTRAST).any(1).sum(1) > 10
    return shows


def _stands_out(glyphs: Glyphs, objects: list[TextObject], renderings: Renderings) -> np.ndarray:
    """False for a glyph in its background's colour, which only nicks the text under it."""
    colors = [objects[index].color for index in glyphs.object]
    filled = np.array([(*(color or (0, 0, 0)), 0) for color in colors], np.uint8).reshape(-1, 1, 1, 4)
    contrast = _distance(filled, renderings.sample(renderings.background, glyphs.ink, 2)).max((1, 2), initial=0)
    return (contrast > _CONTRAST) | np.array([color is None for color in colors], bool)


def _stacking_depth(glyphs: Glyphs, num_objects: int, page: Rect) -> np.ndarray:
    """For each text object, 0 if it overlaps no other. Objects that do overlap get different numbers, from 1."""
    depth = np.zeros(num_objects, int)
    if not len(glyphs):
        return depth
    # Two glyphs overlap if points near their centres fall in one small cell.
    cell = EM / 5
    left, top, right, bottom = glyphs.ink.T[:, :, None]
    x = ((left + (right - left) * np.array([0.3, 0.5, 0.7])) // cell).astype(np.int64)
    y = ((top + (bottom - top) * np.array([0.2, 0.4, 0.6, 0.8])) // cell).astype(np.int64)
    cells = y[:, :, None] * int(page.width / cell + 2) + x[:, None]
    keys = np.sort((cells * num_objects + glyphs.object[:, None, None]).ravel())
    cells, owners = np.divmod(keys, num_objects)
    shared = np.flatnonzero((cells[1:] == cells[:-1]) & (owners[1:] != owners[:-1]))
    pairs = np.unique(np.stack([owners[shared], owners[shared + 1]], 1), axis=0)
    for under, over in pairs.tolist():
        depth[under] = depth[under] or 1
        depth[over] = max(depth[over], depth[under] + 1)
    return np.where(depth > 0, (depth - 1) % _MAX_STACKED_OBJECTS + 1, 0)


@contextmanager
def _inactive(handles: Sequence[Any]) -> Iterator[None]:
    for handle in handles:
        raw.FPDFPageObj_SetIsActive(handle, False)
    try:
        yield
    finally:
        for handle in handles:
            raw.FPDFPageObj_SetIsActive(handle, True)
