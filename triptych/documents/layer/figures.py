"""Finds a page's pictures and drawings, with their labels, and tells which hold text that the layer lacks."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from triptych.documents.layer.geometry import EM, Rect, clusters, union
from triptych.documents.layer.glyphs import Font
from triptych.documents.layer.graphics import Graphics
from triptych.documents.layer.lines import Line
from triptych.documents.layer.parts import Figure, Table
from triptych.documents.layer.tables import CAPTION
from triptych.documents.layer.visibility import Renderings
from triptych.documents.layer.words import Word
from triptych.media.pages.ink import find_drawn_text

_MIN_SIDE = 2 * EM
# Graphics behind more text than this share of their area are a background.
_MAX_TEXT_SHARE = 0.13
_MAX_GRAPHICS = 20_000


def drawn_bullets(words: Sequence[Word], graphics: Graphics) -> list[Word]:
    """Browsers draw a list's bullets as shapes. This takes them out of `graphics`, and gives them as words."""
    dots = [s for s in graphics.shapes + graphics.fills if 1.5 < s.width < 0.8 * EM and 0.8 < s.height / s.width < 1.25]
    bullets = []
    for dot in dots if len(dots) < 200 else ():
        beside = [word for word in words if 0.1 < (word.baseline - dot.y) / word.size < 0.6]
        first = min((w for w in beside if w.box.right > dot.left - EM), key=lambda word: word.box.left, default=None)
        if first and 0 < first.box.left - dot.right < 2 * first.size and dot.width < 0.55 * first.size:
            bullets.append(Word("•", dot, first.baseline, first.size, Font(), first.order, tag=first.tag))
    used = {bullet.box for bullet in bullets}
    graphics.shapes = [shape for shape in graphics.shapes if shape not in used]
    graphics.fills = [fill for fill in graphics.fills if fill not in used]
    return bullets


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
        if image in graphics.images and (drawn_text := _drawn_text(image, renderings)):
            figures.append(Figure(drawn_text, drawn_text=drawn_text, is_lettering=True))
    for figure in figures:
        if not figure.is_lettering:
            figure.lines = _labels(figure.box, lines)
            figure.box = union([figure.box, *(line.box for line in figure.lines)])
            lines = [line for line in lines if line not in figure.lines]
    return figures, lines


def _figure(box: Rect, seeds: list[Rect], graphics: Graphics, renderings: Renderings) -> Figure | None:
    has_image = any(seed in graphics.images for seed in seeds[:500])
    small = sum(seed.height < 3 * EM for seed in seeds)
    drawn_text = (
        _drawn_text(box, renderings) if box.width > _MIN_SIDE and (has_image or small or len(seeds) < 4) else None
    )
    is_low = box.height < _MIN_SIDE
    if drawn_text and (is_low or (not has_image and small == len(seeds) and drawn_text.area > 0.7 * box.area)):
        return Figure(box, drawn_text=drawn_text, is_lettering=True)
    return None if is_low or box.width < _MIN_SIDE else Figure(box, drawn_text=drawn_text)


def _drawn_text(box: Rect, renderings: Renderings) -> Rect | None:
    box = box.padded(3, 3).clipped(renderings.page)
    pixels = renderings.crop_background(box)
    if not pixels.size:
        return None
    found = find_drawn_text(Image.fromarray(np.ascontiguousarray(pixels)))
    if not found:
        return None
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
