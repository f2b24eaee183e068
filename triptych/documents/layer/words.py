"""Joins glyphs into words. A word here has one font, size and baseline, so `x²` is two of them."""

import unicodedata
from dataclasses import dataclass, replace

import numpy as np

from triptych.documents.layer.characters import RIGHT_TO_LEFT, TEX_LARGE_FONT, UNSPACED
from triptych.documents.layer.geometry import Rect, union
from triptych.documents.layer.glyphs import GUESSED_SPACE, WRITTEN_SPACE, Font, Glyphs, TextObject
from triptych.documents.layer.shaped_scripts import is_shaped
from triptych.documents.layer.tags import Tag

# In font sizes. The narrowest space of justified text is wider, and kerning is narrower.
SPACE = 0.15
_MAX_RULES = 500


@dataclass(slots=True, eq=False)
class Word:
    """`box` has the word's advance, and the height of its ink. `order` is its place in the tags, or in the drawing."""

    text: str
    box: Rect
    baseline: float
    size: float
    font: Font
    order: int
    has_leading_space: bool = False
    upright: bool = True
    has_trailing_space: bool = False
    link: str = ""
    tag: Tag | None = None
    # For a fraction, a root, or an operator with limits, which `formulas` has made one word of.
    latex: str = ""
    is_form_entry: bool = False
    is_struck_out: bool = False


def build_words(
    glyphs: Glyphs, texts: list[str], objects: list[TextObject], tags: dict[int, Tag], links: list[tuple[str, Rect]]
) -> list[Word]:
    kept = np.array([bool(text) for text in texts], bool) & ~_is_overprinted(glyphs)
    glyphs = glyphs.select(kept)
    texts = [text for text, keep in zip(texts, kept.tolist(), strict=True) if keep]
    if not texts:
        return []
    x, y = ((glyphs.ink[:, :2] + glyphs.ink[:, 2:]) / 2).T
    link = np.full(len(glyphs), -1)
    for number, (_, rect) in enumerate(links):
        link[(x >= rect.left) & (x <= rect.right) & (y >= rect.top) & (y <= rect.bottom)] = number
    glyphs = replace(glyphs, upright=glyphs.upright & ~_is_stacked(glyphs, texts))
    # The characters of one /ActualText share an origin, and each has a slice of the box.
    repeats_origin = (glyphs.origin == np.roll(glyphs.origin, 1, 0)).all(1) & ~glyphs.in_ligature
    is_slice = repeats_origin | np.roll(repeats_origin, -1)
    left = np.where(glyphs.upright & ~is_slice, glyphs.origin[:, 0], glyphs.advance[:, 0])
    right = glyphs.advance[:, 2]
    content_ids = np.array([each.marked_content_id for each in objects])[glyphs.object]

    spaced, breaks = _breaks(glyphs, texts, left, right)
    breaks[1:] |= (link[1:] != link[:-1]) | (content_ids[1:] != content_ids[:-1])
    starts = np.flatnonzero(breaks)
    ends = [*starts[1:].tolist(), len(texts)]
    boxes = np.stack(
        [
            np.minimum.reduceat(left, starts),
            np.minimum.reduceat(glyphs.ink[:, 1], starts),
            np.maximum.reduceat(right, starts),
            np.maximum.reduceat(glyphs.ink[:, 3], starts),
        ],
        1,
    ).tolist()
    columns = (glyphs.origin[:, 1], glyphs.size, glyphs.object, spaced, glyphs.upright, link, content_ids)
    firsts = zip(starts.tolist(), ends, boxes, *(column[starts].tolist() for column in columns), strict=True)
    rank = {content_id: number for number, content_id in enumerate(tags)}
    space_after = glyphs.space_after.tolist()
    ranked: list[tuple[int, Word]] = []
    for start, end, box, baseline, size, index, space, upright, url, content_id in firsts:
        text = unicodedata.normalize("NFC", "".join(texts[start:end]))
        word = Word(text, Rect(*box), baseline, size, objects[index].font, 0, space, upright, tag=tags.get(content_id))
        word.has_trailing_space = space_after[end - 1]
        if url >= 0:
            word.link = links[url][0]
        if TEX_LARGE_FONT.search(word.font.name) or text == "√":
            # These glyphs hang from their origin, and are centred a quarter of a size above the line's baseline.
            word.baseline = word.box.y + size / 4
        ranked.append((rank.get(content_id, ranked[-1][0] if ranked else 0), word))
    words = _join_rotated([word for _, word in sorted(ranked, key=lambda pair: pair[0])])
    for order, word in enumerate(words):
        word.order = order
    return words


def mark_struck_out(words: list[Word], horizontal_rules: list[Rect]) -> list[Rect]:
    """Returns the rules that strike no words out. A rule that does runs through their middle, and ends with them."""
    if len(horizontal_rules) > _MAX_RULES or not words:
        return horizontal_rules
    left, right, baseline, size = np.array([(w.box.left, w.box.right, w.baseline, w.size) for w in words]).T
    kept = []
    for rule in horizontal_rules:
        height = (baseline - rule.y) / size
        struck = np.flatnonzero((height > 0.17) & (height < 0.45) & (left > rule.left - 2) & (right < rule.right + 2))
        if not len(struck) or right[struck].max() - left[struck].min() < rule.width - size[struck].max():
            kept.append(rule)
            continue
        for index in struck.tolist():
            words[index].is_struck_out = True
    return kept


def _is_overprinted(glyphs: Glyphs) -> np.ndarray:
    """Text is made bold, outlined or shadowed by drawing it again nearby. True for all but the last of such copies."""
    overprinted = np.zeros(len(glyphs), bool)
    row = np.round(glyphs.origin[:, 1] / 4)
    # The second pass finds the copies that the first one's rounding has parted.
    for rows in (row, np.round(glyphs.origin[:, 1] / 4 + 0.5)):
        order = np.lexsort((glyphs.origin[:, 0], rows, glyphs.code))
        one = order[:-1]
        other = order[1:]
        near = np.abs(glyphs.origin[one] - glyphs.origin[other]).max(1, initial=0) < 0.1 * glyphs.size[one]
        same = near & (glyphs.code[one] == glyphs.code[other]) & (glyphs.object[one] != glyphs.object[other])
        overprinted[np.minimum(one, other)[same]] = True
    return overprinted


def _is_stacked(glyphs: Glyphs, texts: list[str]) -> np.ndarray:
    """True in vertical Chinese or Japanese, where each of at least three upright glyphs stands under the last."""
    step = np.diff((glyphs.advance[:, :2] + glyphs.advance[:, 2:]) / 2, axis=0) / glyphs.size[1:, None]
    under = (np.abs(step[:, 0]) < 0.3) & (step[:, 1] > 0.6) & (step[:, 1] < 1.15)
    stacked = np.zeros(len(glyphs), bool)
    for index in np.flatnonzero(under[:-1] & under[1:]).tolist():
        if all(map(UNSPACED.match, texts[index : index + 3])):
            stacked[index : index + 3] = True
    # Punctuation stands off the column's centre.
    is_near = (np.abs(step[:, 0]) < 0.8) & (step[:, 1] > -0.2) & (step[:, 1] < 1.8)
    for index in np.flatnonzero(is_near).tolist() if stacked.any() else ():
        stacked[index + 1] |= stacked[index]
    return stacked


def _breaks(glyphs: Glyphs, texts: list[str], left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each glyph, whether a space comes before it, and whether it begins a word."""
    size = glyphs.size[1:]
    gap = (left[1:] - right[:-1]) / size
    same_style = (glyphs.font[1:] == glyphs.font[:-1]) & (np.abs(size / glyphs.size[:-1] - 1) < 0.02)
    same_line = np.abs(np.diff(glyphs.origin[:, 1])) < 0.08 * size
    same_glyph = glyphs.in_ligature[1:] & (left[1:] == left[:-1])
    is_written = glyphs.space_before[1:] == WRITTEN_SPACE
    continues = same_style & same_line & (left[1:] > left[:-1] - 0.3 * size) & (gap < np.where(is_written, 1.4, 0.6))
    tracking = _tracking(gap, continues, is_written, same_style & same_line, texts)
    space = is_written | ((glyphs.space_before[1:] == GUESSED_SPACE) & (gap > tracking + 0.04))
    breaks = ~same_glyph & (~continues | space | (gap > tracking + SPACE))

    # Right-to-left glyphs stay apart, and are put in order once their line is known.
    backwards = np.zeros(len(texts), bool)
    for index in np.flatnonzero(glyphs.code >= 0x590).tolist():
        backwards[index] = bool(RIGHT_TO_LEFT.match(texts[index]))
    touches_backwards = backwards[1:] | backwards[:-1]
    breaks |= touches_backwards
    space &= ~touches_backwards & same_line & (left[1:] > left[:-1])

    # In the scripts of South and Southeast Asia, glyphs stand above, below and before the letters that they follow.
    shaped = is_shaped(glyphs.code)
    in_cluster = (
        shaped[1:] & shaped[:-1] & ~is_written & (np.abs(gap) < 2) & (np.abs(np.diff(glyphs.origin[:, 1])) < 0.6 * size)
    )
    breaks &= ~in_cluster
    space &= ~in_cluster

    rotated = ~glyphs.upright[1:] & ~glyphs.upright[:-1]
    distance = np.hypot(*np.diff(glyphs.origin, axis=0).T) / size
    breaks = np.where(rotated, (glyphs.space_before[1:] > 0) | (distance > 1.5), breaks)
    breaks |= glyphs.upright[1:] != glyphs.upright[:-1]
    return np.append(False, space), np.append(True, breaks)


def _tracking(
    gap: np.ndarray, continues: np.ndarray, is_written: np.ndarray, in_same_run: np.ndarray, texts: list[str]
) -> np.ndarray:
    """The letter spacing at each gap.

    Digits that stand apart may be separate numbers. They count as spaced out only if the PDF writes its spaces as
    characters, or if the word before them has the same spacing.
    """
    tracking = np.zeros(len(gap))
    bounds = np.flatnonzero(np.diff(continues, prepend=False, append=False)).reshape(-1, 2)
    wide_before = np.append(0, np.cumsum(gap > 0.04))
    for start, end in bounds.tolist():
        if wide_before[end] - wide_before[start] <= 0.7 * (end - start):
            continue
        usual = float(np.median(gap[start:end]))
        is_like_previous = start > 1 and in_same_run[start - 1] and abs(tracking[start - 2] - usual) < 0.05
        has_spaces = is_written[start:end].any() and not is_written[start:end].all()
        is_word = end - start >= 3 and (usual < 0.2 or "".join(texts[start : end + 1]).isalpha() or has_spaces)
        if is_word or is_like_previous:
            tracking[start:end] = usual
    return tracking


def _join_rotated(words: list[Word]) -> list[Word]:
    """Text in another direction than the page's becomes one word for each run, in the order in which it is drawn."""
    joined: list[Word] = []
    for word in words:
        last = joined[-1] if joined else None
        if last and not last.upright and not word.upright and last.box.touches(word.box, word.size):
            last.text += word.text if UNSPACED.match(word.text) else f" {word.text}"
            last.box = union([last.box, word.box])
        else:
            joined.append(word)
    for word in joined:
        if not word.upright:
            word.baseline = word.box.y + word.size / 4
    return joined
