"""Finds a page's pictures and drawings, with their labels, and tells which hold text that the layer lacks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image

from triptych.documents.layer.geometry import EM, Rect, clusters, union
from triptych.documents.layer.graphics import Graphics
from triptych.documents.layer.lines import Line
from triptych.documents.layer.parts import Figure, Table
from triptych.documents.layer.tables import CAPTION
from triptych.documents.layer.visibility import Renderings
from triptych.media.pages.ink import find_drawn_text

_MIN_SIDE = 2 * EM
# Graphics behind more text than this share of their area are a background.
_MAX_TEXT_SHARE = 0.13
_MAX_GRAPHICS = 20_000


def find_figures(
    lines: list[Line], tables: Sequence[Table], graphics: Graphics, renderings: Renderings
) -> tuple[list[Figure], list[Line]]:
    """Returns the figures, and the lines that are not their labels."""
    page = renderings.page
    text = [line.box for line in [*lines, *(line for table in tables for line in table.lines)]]

    def is_background(rect: Rect) -> bool:
        covered = sum(box.area for box in text if rect.holds_centre(box))
        return covered > _MAX_TEXT_SHARE * rect.area or (covered > 0 and not 20 * EM**2 < rect.area < 0.6 * page.area)

    def is_in_table(rect: Rect) -> bool:
        return any(rect.share_inside(table.box.padded(3, 3)) > 0.9 or table.box.holds_centre(rect) for table in tables)

    drawn = [*graphics.images, *graphics.shapes[:_MAX_GRAPHICS]]
    backgrounds = [rect for rect in drawn if rect.area > 20 * EM**2 and is_background(rect)]
    seeds = [rect for rect in drawn if rect not in backgrounds]
    # A chart's bars are boxes with nothing written on them.
    bars = [fill for fill in graphics.fills[:2000] if not any(fill.holds_centre(box) for box in text)]
    bars = [bar for bar in bars if not is_in_table(bar) and bar.area < 0.3 * page.area]
    rules = [rule for rule in graphics.horizontal + graphics.vertical if not is_in_table(rule)]

    rules += _axes(bars)

    figures = []
    rects = [*seeds, *bars, *rules] if seeds or bars else []
    for indices in clusters(rects, 0.6 * EM):
        own_seeds = [rects[index] for index in indices if index < len(seeds)]
        own_bars = [rects[index] for index in indices if len(seeds) <= index < len(seeds) + len(bars)]
        box = union(rects[index] for index in indices)
        is_chart = len({(round(bar.width), round(bar.height)) for bar in own_bars}) >= 3
        has_prose = sum(line.is_long and box.holds_centre(line.box) for line in lines) > 3
        if (own_seeds or is_chart) and not is_background(box) and not has_prose and box.area < 0.8 * page.area:
            groups = [(box, own_seeds)]
        else:
            groups = [
                (union(own_seeds[i] for i in each), [own_seeds[i] for i in each]) for each in clusters(own_seeds, 6)
            ]
        for box, members in groups:
            if (figure := _figure(box, members, graphics, renderings)) and not is_background(box):
                figures.append(figure)
    for image in backgrounds:
        if image not in graphics.images:
            continue
        drawn_text = _drawn_text(image, renderings)
        # A scan with a stamp on it may lie on its side, and is read whole.
        if (
            image.area > 0.6 * page.area
            and len(text) < 6
            and (drawn_text or _drawn_text(image, renderings, rotated=True))
        ):
            drawn_text = image
        if drawn_text:
            figures.append(Figure(drawn_text, drawn_text=drawn_text, is_lettering=True))
    for figure in figures:
        if not figure.is_lettering:
            figure.lines = _labels(figure.box, lines)
            figure.box = union([figure.box, *(line.box for line in figure.lines)])
            lines = [line for line in lines if line not in figure.lines]
    return figures, lines


def is_lettering(box: Rect, renderings: Renderings) -> bool:
    """Whether the background has a word or a line there: strokes as dense as letters, on a plain colour."""
    pixels = renderings.crop_background(box.padded(0.5, 0.5))
    if min(pixels.shape[:2]) < 7 or not 0.9 < box.width / box.height < 150 or box.height > 9 * EM:
        return False
    around = renderings.crop_background(box.padded(2, 2)).astype(np.int16)
    paper = np.median(np.concatenate([around[0], around[-1]]), 0)
    ink = np.abs(pixels - paper).max(2) > 60
    strokes = (ink[:, 1:] & ~ink[:, :-1]).sum(1)[len(ink) // 4 : -len(ink) // 4].mean()
    is_clear = (np.abs(np.concatenate([around[0], around[-1]]) - paper).max(1) < 30).mean() > 0.9
    return bool(is_clear and 0.08 < ink.mean() < 0.65 and strokes >= max(1.1 * box.width / box.height, 2.5))


def _axes(bars: list[Rect]) -> list[Rect]:
    """A line along the common edge of three or more bars, for a chart that draws none."""
    aligned: defaultdict[tuple[str, int, int], list[Rect]] = defaultdict(list)
    for bar in bars:
        aligned["bottom", round(bar.bottom), round(bar.width)].append(bar)
        aligned["left", round(bar.left), round(bar.height)].append(bar)
    axes = []
    for (edge, _, _), group in aligned.items():
        box = union(group)
        if len({round(bar.area) for bar in group}) >= 3 and sum(bar.area for bar in group) > 0.2 * box.area:
            axes.append(box._replace(top=box.bottom) if edge == "bottom" else box._replace(right=box.left))
    return axes


def _figure(box: Rect, seeds: list[Rect], graphics: Graphics, renderings: Renderings) -> Figure | None:
    has_image = any(seed in graphics.images for seed in seeds[:500])
    is_low = box.height < _MIN_SIDE
    # A row of stars or dots has shapes of one size.
    are_alike = len(seeds) > 1 and len({(round(seed.width, 1), round(seed.height, 1)) for seed in seeds}) == 1
    if seeds and (is_low or not has_image) and not are_alike and is_lettering(box, renderings):
        return Figure(box, drawn_text=box.padded(3, 2), is_lettering=True)
    if is_low or box.width < _MIN_SIDE:
        return None
    small = sum(seed.height < 3 * EM for seed in seeds)
    drawn_text = _drawn_text(box, renderings) if has_image or small or len(seeds) < 4 else None
    is_text = drawn_text is not None and not has_image and small == len(seeds) and drawn_text.area > 0.7 * box.area
    return Figure(box, drawn_text=drawn_text, is_lettering=is_text)


def _drawn_text(box: Rect, renderings: Renderings, rotated: bool = False) -> Rect | None:
    """Where in the box the background has text. With `rotated`, the text runs down it."""
    box = box.padded(3, 3).clipped(renderings.page)
    pixels = renderings.crop_background(box)
    if not pixels.size:
        return None
    found = find_drawn_text(Image.fromarray(np.ascontiguousarray(np.rot90(pixels, int(rotated)))))
    if not found or rotated:
        return box if found else None
    left, top, right, bottom = union(Rect(*each) for each in found)
    x = box.left + np.array([left, right]) * box.width
    y = box.top + np.array([top, bottom]) * box.height
    return Rect(x[0], y[0], x[1], y[1]).padded(3 * EM, EM).clipped(box)


def _labels(box: Rect, lines: list[Line]) -> list[Line]:
    """The lines inside the figure, and the short ones along its edges, such as an axis's numbers."""
    labels = []
    for line in lines:
        is_short = not line.is_long and (line.is_number or line.size < 0.95 * EM) and not CAPTION.match(line.text)
        is_beside = line.box.touches(box, 0.9 * EM) and line.box.share_inside(box.padded(4 * EM, 2 * EM)) > 0.99
        if box.holds_centre(line.box) or (is_short and is_beside):
            labels.append(line)
    return labels
