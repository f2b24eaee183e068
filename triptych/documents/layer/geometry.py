"""Rectangles on a page, and the frame in which the layout is worked out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triptych.types import Box

# The frame is scaled so that the page's usual letters have this size. Lengths that are not given as a multiple of a
# font size are in these units, and so mean the same on a slide, a receipt and a poster.
EM = 10.0


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return max(self.width, 0) * max(self.height, 0)

    @property
    def x(self) -> float:
        """The centre's."""
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        """The centre's."""
        return (self.top + self.bottom) / 2

    def padded(self, x: float, y: float) -> "Rect":
        return Rect(self.left - x, self.top - y, self.right + x, self.bottom + y)

    def clipped(self, other: "Rect") -> "Rect":
        return Rect(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def x_overlap(self, other: "Rect") -> float:
        """If they do not overlap, it is minus the gap between them."""
        return min(self.right, other.right) - max(self.left, other.left)

    def y_overlap(self, other: "Rect") -> float:
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def touches(self, other: "Rect", gap: float = 0) -> bool:
        return self.x_overlap(other) >= -gap and self.y_overlap(other) >= -gap

    def holds_centre(self, other: "Rect") -> bool:
        return self.left <= other.x <= self.right and self.top <= other.y <= self.bottom

    def share_inside(self, other: "Rect") -> float:
        """The share of this rectangle's area that lies in the other."""
        return self.clipped(other).area / max(self.area, 1e-12)


def union(rects: Iterable[Rect]) -> Rect:
    lefts, tops, rights, bottoms = zip(*rects, strict=True)
    return Rect(min(lefts), min(tops), max(rights), max(bottoms))


def clusters(rects: Sequence[Rect], gap: float) -> list[list[int]]:
    """Groups the rectangles' indices, until no two groups' bounds are within `gap` of each other."""
    bounds = np.zeros((len(rects), 4))
    members: list[list[int]] = []
    for index, rect in enumerate(rects):
        group = [index]
        while members:
            used = bounds[: len(members)]
            near = (used[:, :2] <= np.add(rect[2:], gap)) & (used[:, 2:] >= np.subtract(rect[:2], gap))
            hits = np.flatnonzero(near.all(1))
            if not len(hits):
                break
            for hit in hits[::-1]:
                rect = union([rect, Rect(*bounds[hit])])
                members[hit] += group
                group = members[hit]
                members[hit] = members[-1]
                members.pop()
                bounds[hit] = bounds[len(members)]
        bounds[len(members)] = rect
        members.append(group)
    return members


def unrotate(box: Box, rotation: int) -> Box:
    """Undoes `rotation` quarter turns anticlockwise."""
    left, top, right, bottom = box
    for _ in range(rotation):
        left, top, right, bottom = 1 - bottom, left, 1 - top, right
    return left, top, right, bottom


@dataclass(frozen=True)
class Frame:
    """The page with its text upright, its origin at the top left, and y pointing down.

    `bounds` are the page's left, bottom, right and top in PDF space, and `scale` converts from PDF's units.
    `direction` is that of the text in PDF space, and `rotation` is from the displayed page to the frame. Both are in
    quarter turns anticlockwise.
    """

    bounds: tuple[float, float, float, float]
    scale: float
    direction: int
    rotation: int

    @property
    def page(self) -> Rect:
        return self.rect(*self.bounds)

    def points(self, points: np.ndarray) -> np.ndarray:
        """From PDF space. The last axis has x and y."""
        left, bottom, right, top = self.bounds
        x = points[..., 0]
        y = points[..., 1]
        axes = [x - left, y - bottom, right - x, top - y]
        return np.stack([axes[self.direction], axes[(self.direction + 3) % 4]], -1) * self.scale

    def rects(self, corners: np.ndarray) -> np.ndarray:
        """From [n, 4], which has two opposite corners in PDF space, to the fields of `Rect`."""
        points = self.points(corners.reshape(-1, 2, 2))
        return np.concatenate([np.minimum(points[:, 0], points[:, 1]), np.maximum(points[:, 0], points[:, 1])], 1)

    def rect(self, *corners: float) -> Rect:
        return Rect(*self.rects(np.array(corners))[0].tolist())

    def box(self, rect: Rect) -> Box:
        """As fractions of the displayed page."""
        _, _, width, height = self.page
        left, top, right, bottom = np.clip(np.divide(rect, (width, height, width, height)), 0, 1).tolist()
        return unrotate((left, top, right, bottom), self.rotation)
