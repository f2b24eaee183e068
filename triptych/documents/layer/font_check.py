"""Checks that the layer's characters are those that the glyphs show. A font's map to Unicode can be missing or wrong.

Each distinct glyph that is said to be ASCII is compared with that character in PDF's standard fonts. For other scripts
there are only the cheap signs: no map, a code that is no character, or a width that the character cannot have.
"""

import string
import unicodedata
from functools import cache

import numpy as np
import pypdfium2 as pdfium

from triptych.documents.layer.geometry import Frame
from triptych.documents.layer.glyphs import Glyphs, TextObject, read_glyphs
from triptych.documents.layer.visibility import Renderer, Renderings

_CHARACTERS = string.digits + string.ascii_letters + "#$%&+<=>?@"
# No shape tells these apart in every font.
_LOOKALIKES = ("1lIi", "0Oo", "9gq", "5Ss", "2Zz", "6b", "8B")
_SMALL_MARKS = [ord(mark) for mark in ".,'\"-_`"]
_STANDARD_FONTS = (
    "Helvetica", "Helvetica-Bold", "Helvetica-Oblique", "Times-Roman", "Times-Bold", "Times-Italic", "Times-BoldItalic",
    "Courier", "Courier-Bold",
)  # fmt: skip
_SIDE = 12
# A glyph that is rendered lower than this has no shape to compare.
_MIN_PIXELS = 6
# In correlation with the standard fonts. A glyph is suspect if another character fits it better by the first margin,
# and wrong if another fits it closely, and better by the second. The last two are for one digit in place of another.
_SUSPECT_MARGIN = 0.15
_WRONG_MARGIN = 0.2
_CLOSE_FIT = 0.93
_DIGIT_MARGIN = 0.09
_DIGIT_FIT = 0.8
_POOR_FIT = 0.4


def unsound_glyphs(glyphs: Glyphs, objects: list[TextObject], renderings: Renderings) -> np.ndarray:
    """True for each glyph whose character is not to be trusted."""
    extent = (glyphs.ink[:, 2:] - glyphs.ink[:, :2]) / glyphs.size[:, None]
    width, height = (extent * 200).round().astype(np.int64).clip(0, 1023).T
    # One character may be claimed for two glyphs of a font, which their sizes then tell apart.
    keys = ((glyphs.font << 21 | glyphs.code) << 10 | width) << 10 | height
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    distinct = glyphs.select(firsts)
    characters = [chr(min(code, 0x10FFFF)) for code in distinct.code.tolist()]

    checked, suspect, wrong = _compare_shapes(distinct, characters, objects, renderings)
    wrong |= (
        np.isin(distinct.code, _SMALL_MARKS) & (extent[firsts, 1] > 0.55) & distinct.upright & ~distinct.in_ligature
    )
    is_wide = np.array([unicodedata.east_asian_width(each) == "W" and each.isalpha() for each in characters], bool)
    narrow = is_wide & (extent[firsts].max(1) < 0.72) & (extent[firsts, 0] < 0.6)
    is_accented = (distinct.code >= 0xC0) & (distinct.code <= 0xFF)
    unsound = np.array([unicodedata.category(each) in ("Cc", "Co", "Cn") or each == "\ufffd" for each in characters])
    unsound |= wrong | (distinct.unmapped & suspect)
    is_digit = (distinct.code >= ord("0")) & (distinct.code <= ord("9"))
    is_ascii = (distinct.code > 32) & (distinct.code < 127)

    counts = np.bincount(inverse)
    for font in np.unique(distinct.font):
        rows = distinct.font == font
        doubts = ((suspect | wrong | narrow) & rows).sum()
        is_garbled = doubts >= 3 and doubts > 0.4 * ((checked | wrong | is_wide) & rows).sum()
        # Cyrillic or Greek that is mapped as Latin-1 comes out as little but accented letters.
        is_misencoded = (rows & is_accented).sum() > 8 and counts[rows & is_accented].sum() > 0.6 * counts[rows].sum()
        if is_garbled or is_misencoded:
            unsound |= rows
        elif (wrong & rows).sum() >= 2:
            unsound |= suspect & rows
        # Some digits are too alike to tell, so one wrong digit discredits them all.
        if (wrong & rows & is_digit).any():
            unsound |= rows & is_digit
        # Where a font has no map, but its letters prove to be numbered as in ASCII, its punctuation is too.
        is_numbered_as_ascii = (rows & checked & ~suspect).sum() >= 5
        unsound |= rows & distinct.unmapped & ~checked & ~(is_ascii & is_numbered_as_ascii)
    return unsound[inverse]


def _compare_shapes(
    glyphs: Glyphs, characters: list[str], objects: list[TextObject], renderings: Renderings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which glyphs could be checked, which are suspect, and which are surely wrong."""
    pixels = renderings.pixel_rects(glyphs.ink)
    claimed = np.array([_CHARACTERS.find(each) for each in characters])
    checked = (claimed >= 0) & (pixels[:, 3] - pixels[:, 1] >= _MIN_PIXELS) & glyphs.upright
    # Mathematics has script and blackboard letters.
    checked &= np.array([not objects[index].font.math for index in glyphs.object], bool)
    # The characters of a ligature share one glyph, which looks like none of them.
    checked &= ~glyphs.in_ligature
    rows = np.flatnonzero(checked)
    templates, accepted = _templates()
    fits = (_shapes(renderings, glyphs.ink[rows]) @ templates.T).reshape(
        len(rows), len(_STANDARD_FONTS), len(_CHARACTERS)
    )
    fits = fits.max(1)
    own = np.zeros(len(glyphs))
    best = np.zeros(len(glyphs))
    own[rows] = np.where(accepted[claimed[rows]], fits, -1).max(1)
    best[rows] = fits.max(1)
    suspect = checked & ((best - own > _SUSPECT_MARGIN) | (own < _POOR_FIT))
    wrong = checked & (best > _CLOSE_FIT) & (best - own > _WRONG_MARGIN)
    # Digits vary less between fonts than letters do, and matter more. They come first in `_CHARACTERS`.
    best_digit = fits[:, :10].max(1)
    # A wide 7, such as DejaVu's, fits Helvetica's 1 even better than it fits a 7.
    is_digit = (claimed[rows] < 10) & ~((claimed[rows] == 7) & (own[rows] > _DIGIT_FIT))
    wrong[rows] |= is_digit & (best_digit > _DIGIT_FIT) & (best_digit - own[rows] > _DIGIT_MARGIN)
    return checked, suspect, wrong


def _shapes(renderings: Renderings, ink: np.ndarray) -> np.ndarray:
    """[glyphs, _SIDE * _SIDE], blurred, and normalised so that a dot product is a correlation."""
    fine = renderings.contrast(ink, 2 * _SIDE).astype(np.float32)
    # A narrow glyph keeps some of its proportions, or a plain stem would fill the square.
    aspect = (ink[:, 2] - ink[:, 0]) / np.maximum(ink[:, 3] - ink[:, 1], 1e-6)
    squeeze = np.minimum(aspect / 0.5, 1)[:, None, None] * 0.84
    source = (np.arange(2 * _SIDE) + 0.5) / (2 * _SIDE) - 0.5
    target = ((np.arange(_SIDE) + 0.5) / _SIDE - 0.5)[:, None]

    def blur(positions: np.ndarray) -> np.ndarray:
        return np.exp(-(((target - positions) * _SIDE / 0.8) ** 2) / 2)

    shapes = (blur(source * 0.84) @ fine @ blur(source * squeeze).swapaxes(1, 2)).reshape(len(ink), _SIDE * _SIDE)
    shapes -= shapes.mean(1, keepdims=True)
    return shapes / np.maximum(np.linalg.norm(shapes, axis=1, keepdims=True), 1e-6)


@cache
def _templates() -> tuple[np.ndarray, np.ndarray]:
    """Each character's shape in each standard font, and for each character those that it may look like."""
    fonts = " ".join(f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for name in _STANDARD_FONTS)
    lines = " ".join(f"/{name} 10 Tf ({_CHARACTERS}) '" for name in _STANDARD_FONTS)
    page_object = f"/Type /Page /MediaBox [0 0 800 150] /Resources << /Font << {fonts} >> >> /Contents 4 0 R"
    # PDFium rebuilds the cross-reference table that this file lacks.
    source = f"""%PDF-1.4
        1 0 obj << /Type /Catalog /Pages 2 0 R >> endobj
        2 0 obj << /Type /Pages /Count 1 /Kids [3 0 R] >> endobj
        3 0 obj << {page_object} >> endobj
        4 0 obj << >> stream\nBT 3 Tc 15 TL 5 148 Td {lines} ET\nendstream endobj
        trailer << /Root 1 0 R >>"""
    with pdfium.PdfDocument(source.encode()) as document:
        page = document[0]
        frame = Frame(page.get_bbox(), 1, 0, 0)
        glyphs, objects = read_glyphs(page.get_textpage())
        shown = Renderer(page, frame).render()
    shapes = _shapes(Renderings(shown, np.full_like(shown, 255), frame.page), glyphs.in_frame(frame, objects).ink)

    def may_look_like(one: str, other: str) -> bool:
        # Small capitals are lower-case letters to the layer.
        return other in (one, one.upper(), one.lower()) or any(one in each and other in each for each in _LOOKALIKES)

    return shapes, np.array([[may_look_like(one, other) for other in _CHARACTERS] for one in _CHARACTERS])
