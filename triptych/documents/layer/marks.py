"""Bullets and check boxes that a page draws as shapes. Each is taken out of the graphics, and given as a word."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from triptych.documents.layer.geometry import EM, Rect
from triptych.documents.layer.glyphs import Font
from triptych.documents.layer.graphics import Graphics
from triptych.documents.layer.visibility import Renderings
from triptych.documents.layer.words import Word

# A page with more is a scatter plot.
_MAX_MARKS = 200


def drawn_marks(words: Sequence[Word], graphics: Graphics, renderings: Renderings) -> list[Word]:
    marks = _check_boxes(words, graphics.squares, renderings)
    boxes = [mark.box.padded(1, 1) for mark in marks]
    dots = [square for square in graphics.squares if square.width < 0.8 * EM and not any(map(square.touches, boxes))]
    for dot in dots if len(dots) < _MAX_MARKS else ():
        first = _word_after(dot, words)
        if first and dot.width < 0.55 * first.size and dot in graphics.shapes + graphics.fills:
            marks.append(_word("•", dot, first))
    used = [mark.box.padded(1.5, 1.5) for mark in marks]
    for rects in (graphics.shapes, graphics.fills, graphics.horizontal, graphics.vertical) if used else ():
        rects[:] = [rect for rect in rects if not any(rect.clipped(box) == rect for box in used)]
    return marks


def _check_boxes(words: Sequence[Word], squares: list[Rect], renderings: Renderings) -> list[Word]:
    """An icon looks like a ticked box, so a box counts only if the page has an empty one of its size."""
    large = [square for square in squares if square.width > 0.62 * EM]
    found: list[tuple[Rect, Word, bool]] = []
    for square in sorted(large, key=lambda square: -square.area) if len(large) < _MAX_MARKS else ():
        label = _word_after(square, words)
        if not label or any(box.holds_centre(square) for box, _, _ in found):
            continue
        whole = renderings.crop_background(square.padded(1, 1)).astype(np.int16)
        inner = renderings.crop_background(square.padded(-square.width / 4, -square.height / 4)).astype(np.int16)
        if not inner.size or np.ptp(whole, axis=(0, 1)).max() < 30 or any(square.holds_centre(w.box) for w in words):
            continue
        is_empty = np.abs(inner - whole[0, 0]).max() < 30
        # A chart's legend has squares of one colour.
        if is_empty or np.ptp(inner, axis=(0, 1)).max() > 60 or inner.max() < 60:
            found.append((square, label, not is_empty))
    empty = Counter(round(square.width) for square, _, is_ticked in found if not is_ticked)
    return [_word("[x]" if ticked else "[ ]", box, label) for box, label, ticked in found if empty[round(box.width)]]


def _word_after(mark: Rect, words: Sequence[Word]) -> Word | None:
    beside = [word for word in words if 0.05 < (word.baseline - mark.y) / word.size < 0.75]
    first = min((w for w in beside if w.box.right > mark.left - EM / 2), key=lambda word: word.box.left, default=None)
    return first if first and 0 < first.box.left - mark.right < 2 * first.size else None


def _word(text: str, box: Rect, label: Word) -> Word:
    label.has_leading_space = True
    return Word(text, box, label.baseline, label.size, Font(), label.order, has_leading_space=True, tag=label.tag)
