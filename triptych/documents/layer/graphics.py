"""What a page draws besides text: ruled lines, filled boxes, other shapes and images."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pypdfium2.raw as raw

from triptych.documents.layer.geometry import EM, Frame, Rect, union
from triptych.documents.layer.visibility import Renderings

_MAX_RULE_WIDTH = EM / 3
_MAX_OBJECTS = 100_000
_MAX_FORM_DEPTH = 12
# Beyond these, a path is a drawing, and is not searched for rules.
_MAX_SEGMENTS = 2000
_MAX_PARSED_PATHS = 4000


@dataclass
class Graphics:
    """A rule's rectangle has no thickness. `squares` lists again the paths that could be bullets or check boxes."""

    horizontal: list[Rect] = field(default_factory=list)
    vertical: list[Rect] = field(default_factory=list)
    fills: list[Rect] = field(default_factory=list)
    shapes: list[Rect] = field(default_factory=list)
    images: list[Rect] = field(default_factory=list)
    squares: list[Rect] = field(default_factory=list)

    def add_rule(self, rect: Rect) -> None:
        if rect.width >= rect.height:
            self.horizontal.append(Rect(rect.left, rect.y, rect.right, rect.y))
        else:
            self.vertical.append(Rect(rect.x, rect.top, rect.x, rect.bottom))


@dataclass(frozen=True)
class PageObject:
    """`matrix` is [3, 3], from the space of the object's form to PDF space."""

    handle: Any
    type: int
    matrix: np.ndarray


def page_objects(page: Any) -> list[PageObject]:
    """With those inside form XObjects."""

    def walk(handles: Iterator[Any], matrix: np.ndarray, depth: int) -> Iterator[PageObject]:
        for handle in handles:
            object_type = raw.FPDFPageObj_GetType(handle)
            if object_type != raw.FPDF_PAGEOBJ_FORM:
                yield PageObject(handle, object_type, matrix)
            elif depth < _MAX_FORM_DEPTH:
                count = raw.FPDFFormObj_CountObjects(handle)
                children = (raw.FPDFFormObj_GetObject(handle, index) for index in range(count))
                yield from walk(children, _matrix(handle) @ matrix, depth + 1)

    top = (raw.FPDFPage_GetObject(page.raw, index) for index in range(raw.FPDFPage_CountObjects(page.raw)))
    return list(islice(walk(top, np.eye(3), 0), _MAX_OBJECTS))


def read_graphics(objects: list[PageObject], frame: Frame, renderings: Renderings) -> Graphics:
    graphics = Graphics()
    page = frame.page
    drawn = [each for each in objects if each.type != raw.FPDF_PAGEOBJ_TEXT]
    for number, (each, bounds) in enumerate(zip(drawn, _bounds(drawn, frame), strict=True)):
        if not bounds.touches(page):
            continue
        if 1.5 < bounds.width < 1.9 * EM and 0.8 < bounds.height / bounds.width < 1.25:
            graphics.squares.append(bounds)
        if each.type != raw.FPDF_PAGEOBJ_PATH:
            visible = _clip(each, frame, bounds.clipped(page))
            if visible.area:
                (graphics.images if each.type == raw.FPDF_PAGEOBJ_IMAGE else graphics.fills).append(visible)
        elif _is_rule(bounds):
            graphics.add_rule(bounds)
        elif (
            number > _MAX_PARSED_PATHS or max(bounds.width, bounds.height) < EM or not _add_boxes(each, frame, graphics)
        ):
            graphics.shapes.append(bounds.clipped(page))
    # Some programs draw a rule as an image.
    for image in filter(_is_rule, graphics.images):
        graphics.add_rule(image)
    return Graphics(
        horizontal=_shown(_joined(graphics.horizontal), renderings, 0, 2),
        vertical=_shown(_transposed(_joined(_transposed(graphics.vertical))), renderings, 2, 0),
        fills=_shown(graphics.fills, renderings, 2, 2),
        shapes=_shown(graphics.shapes, renderings, 1, 1),
        images=_shown([image for image in graphics.images if not _is_rule(image)], renderings, 2, 2),
        squares=graphics.squares,
    )


def _is_rule(rect: Rect) -> bool:
    short, long = sorted((rect.width, rect.height))
    return short <= _MAX_RULE_WIDTH and long >= 2.5 * short and long > 2


def _matrix(handle: Any) -> np.ndarray:
    m = raw.FS_MATRIX(1, 0, 0, 1, 0, 0)
    raw.FPDFPageObj_GetMatrix(handle, m)
    return np.array([[m.a, m.b, 0], [m.c, m.d, 0], [m.e, m.f, 1]])


def _bounds(objects: list[PageObject], frame: Frame) -> list[Rect]:
    sides = [ctypes.c_float() for _ in range(4)]
    corners = []
    for each in objects:
        raw.FPDFPageObj_GetBounds(each.handle, *sides)
        left, bottom, right, top = (side.value for side in sides)
        corners.append([(left, bottom, 1), (left, top, 1), (right, bottom, 1), (right, top, 1)])
    matrices = np.array([each.matrix for each in objects]).reshape(-1, 3, 3)
    points = frame.points(np.nan_to_num(np.array(corners).reshape(-1, 4, 3) @ matrices))
    return [Rect(*row) for row in np.concatenate([points.min(1), points.max(1)], 1).tolist()]


def _points(segments: list[Any], matrix: np.ndarray, frame: Frame) -> list[list[float]]:
    x = ctypes.c_float()
    y = ctypes.c_float()
    points = []
    for segment in segments:
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        points.append((x.value, y.value, 1))
    return frame.points(np.array(points).reshape(-1, 3) @ matrix).tolist()


def _around(points: list[list[float]]) -> Rect:
    return union(Rect(x, y, x, y) for x, y in points)


def _clip(each: PageObject, frame: Frame, bounds: Rect) -> Rect:
    clip = raw.FPDFPageObj_GetClipPath(each.handle)
    for path in range(raw.FPDFClipPath_CountPaths(clip) if clip else 0):
        count = raw.FPDFClipPath_CountPathSegments(clip, path)
        if 0 < count <= _MAX_SEGMENTS:
            segments = [raw.FPDFClipPath_GetPathSegment(clip, path, index) for index in range(count)]
            bounds = bounds.clipped(_around(_points(segments, each.matrix, frame)))
    return bounds


def _add_boxes(path: PageObject, frame: Frame, graphics: Graphics) -> bool:
    """Adds a path that has only horizontal and vertical lines, and perhaps rounded corners. Returns whether it did."""
    count = raw.FPDFPath_CountSegments(path.handle)
    if not 0 < count <= _MAX_SEGMENTS:
        return False
    segments = [raw.FPDFPath_GetPathSegment(path.handle, index) for index in range(count)]
    points = _points(segments, _matrix(path.handle) @ path.matrix, frame)
    types = [raw.FPDFPathSegment_GetType(segment) for segment in segments]
    starts = [index for index, each in enumerate(types) if each == raw.FPDF_SEGMENT_MOVETO or not index]
    boxes = []
    edges = []
    for start, end in pairwise([*starts, count]):
        box = _around(points[start:end])
        sides = [_around(points[i - 1 : i + 1]) for i in range(start + 1, end) if types[i] == raw.FPDF_SEGMENT_LINETO]
        if raw.FPDFPathSegment_GetClose(segments[end - 1]):
            sides.append(_around([points[start], points[end - 1]]))
        straight = [side for side in sides if min(side.width, side.height) < 0.5]
        length = sum(side.width + side.height for side in straight)
        is_box = len(straight) == len(sides) and length >= 0.95 * (box.width + box.height)
        if not (is_box or _is_rule(box)):
            return False
        boxes.append(box)
        edges += straight
    fill_mode = ctypes.c_int()
    stroked = ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path.handle, fill_mode, stroked)
    # A border may be filled as the ring between two outlines.
    is_ring = len(boxes) == 2 and max(abs(a - b) for a, b in zip(*boxes, strict=True)) <= _MAX_RULE_WIDTH
    if stroked.value or is_ring:
        for edge in filter(_is_rule, edges):
            graphics.add_rule(edge)
    if fill_mode.value and not is_ring:
        for box in boxes:
            if _is_rule(box):
                graphics.add_rule(box)
            elif box.area:
                graphics.fills.append(box.clipped(frame.page))
    return True


def _transposed(rects: list[Rect]) -> list[Rect]:
    return [Rect(rect.top, rect.left, rect.bottom, rect.right) for rect in rects]


def _joined(rules: list[Rect]) -> list[Rect]:
    """Joins horizontal rules that continue each other, as a table's do when each cell draws its own."""
    levels: list[list[Rect]] = []
    for rule in sorted(rules, key=lambda rule: rule.top):
        if not levels or rule.top - levels[-1][0].top > 1:
            levels.append([])
        levels[-1].append(rule)
    joined: list[Rect] = []
    for level in levels:
        first, *others = sorted(level)
        joined.append(first)
        for rule in others:
            if rule.left <= joined[-1].right + 1.5:
                joined[-1] = joined[-1]._replace(right=max(rule.right, joined[-1].right))
            else:
                joined.append(rule)
    return joined


def _shown(rects: list[Rect], renderings: Renderings, pad_x: float, pad_y: float) -> list[Rect]:
    """Leaves out what does not differ from its surroundings, such as a white box on white paper."""
    padded = np.array([rect.padded(pad_x, pad_y) for rect in rects]).reshape(-1, 4)
    inside = np.clip(padded, 0, np.array(renderings.page[2:] * 2) - 0.01)
    colours = renderings.sample(renderings.background, inside, 12).astype(np.int16)
    # The grid's outermost points lie inside a large rectangle, so the corners are sampled too.
    corners = [renderings.sample(renderings.background, inside[:, [x, y, x, y]], 1) for x, y in ((0, 1), (2, 3))]
    spread = np.max([np.abs(colours - corner).max((1, 2, 3), initial=0) for corner in corners], 0)
    return [rect for rect, each in zip(rects, spread.tolist(), strict=True) if each > 3]
