"""A page's glyphs, as arrays in the order in which the PDF draws them."""

import ctypes
import math
import re
from dataclasses import dataclass, fields, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
import pypdfium2.raw as raw

from triptych.documents.layer.geometry import EM, Frame

# A space that PDFium has guessed from a gap, and one that is a character in the PDF.
GUESSED_SPACE = 1
WRITTEN_SPACE = 2

_BOLD = re.compile(r"(?i)bold|black|heavy|demi|-medi$|-mediital|^(cm|sf|ec)(ss)?b[xi\d]|sfsx|cmmib|\.b$")
_ITALIC = re.compile(r"(?i)ital|oblique|-it$|^(cm|sf|ec)(ti|mi|sl)|\.i$")
_MONOSPACE = re.compile(r"(?i)mono(?!type)|monl|courier|consol|menlo|monaco|typewriter|^(cm|sf|ec|tx)tt|code")
_MATH = re.compile(r"(?i)math|^(cm|tx|px|rtx|ntx|rpx)(mi|b?sy|ex)|^ms[ab]m|^eu[fs]m|^rsfs|^mt(mi|sy|ex)|stix.*ital")
_FIXED_PITCH_FLAG = 1
_ITALIC_FLAG = 1 << 6
_FORCE_BOLD_FLAG = 1 << 18
_UNPAINTED_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


@dataclass(frozen=True)
class Font:
    name: str = ""
    bold: bool = False
    italic: bool = False
    monospace: bool = False
    math: bool = False


@dataclass(frozen=True)
class TextObject:
    """One drawing operation's text. `angle` is in PDF space, in quarter turns anticlockwise."""

    handle: Any
    font: Font
    size: float
    angle: float
    # The fill's red, green and blue, or None if the text is stroked.
    color: tuple[int, int, int] | None
    is_painted: bool
    marked_content_id: int


@dataclass(frozen=True)
class Glyphs:
    """Each array has a row for each glyph. Spaces are no glyphs: see `space_before`."""

    code: np.ndarray
    # [n, 4]: the outline's bounds, and the room that the glyph takes in its line.
    ink: np.ndarray
    advance: np.ndarray
    # [n, 2]: the start of its baseline.
    origin: np.ndarray
    size: np.ndarray
    # Indices into the page's text objects, and into its fonts.
    object: np.ndarray
    font: np.ndarray
    # WRITTEN_SPACE, GUESSED_SPACE or 0.
    space_before: np.ndarray
    # The PDF has a space after it.
    space_after: np.ndarray
    # The font does not say which character this is, so `code` is only the glyph's number.
    unmapped: np.ndarray
    # A ligature has a row for each of its characters, mostly all with the same boxes.
    in_ligature: np.ndarray
    # It runs in the direction of the page's frame.
    upright: np.ndarray

    def __len__(self) -> int:
        return len(self.code)

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def in_frame(self, frame: Frame, objects: list[TextObject]) -> Self:
        angles = np.array([each.angle for each in objects])[self.object]
        return replace(
            self,
            upright=np.abs((angles - frame.direction + 2) % 4 - 2) < 0.05,
            ink=frame.rects(self.ink),
            advance=frame.rects(self.advance),
            origin=frame.points(self.origin),
            size=self.size * frame.scale,
        )


def read_glyphs(text_page: Any) -> tuple[Glyphs, list[TextObject]]:
    """Their coordinates are in PDF space."""
    count = text_page.count_chars()
    handle = ctypes.cast(text_page.raw, ctypes.c_void_p).value

    def for_each(function: Any, result: Any, indices: Any, out: np.ndarray | None = None, pointers: int = 0) -> Any:
        """Calls one of PDFium's functions for each glyph, with pointers to the first `pointers` columns of `out`.

        pypdfium2's own wrappers would take most of a page's time, so this passes plain addresses.
        """
        plain = ctypes.PYFUNCTYPE(result, ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * pointers)
        columns = []
        if out is not None:
            start = out.ctypes.data
            columns = [range(start + k * out.itemsize, start + out.nbytes, out.strides[0]) for k in range(pointers)]
        return list(map(ctypes.cast(function, plain), repeat(handle), indices, *columns))

    codes = np.array(for_each(raw.FPDFText_GetUnicode, ctypes.c_uint, range(count)), np.int64)
    owners = np.array(for_each(raw.FPDFText_GetTextObject, ctypes.c_size_t, range(count)), np.uint64)
    generated = np.array(for_each(raw.FPDFText_IsGenerated, ctypes.c_int, range(count))) == 1
    unmapped = np.array(for_each(raw.FPDFText_HasUnicodeMapError, ctypes.c_int, range(count))) == 1
    # PDFium reports a hyphen at a line's end as the code 2.
    codes[(codes == 2) & ~unmapped] = ord("-")
    is_space = generated | (owners == 0) | (np.isin(codes, [9, 10, 13, 32, 0xA0, 0x202F, 0x3000]) & ~unmapped)
    is_space |= (codes >= 0x2000) & (codes <= 0x200A)
    rows = np.flatnonzero(~is_space)
    indices = rows.tolist()

    ink = np.zeros((len(rows), 4))
    advance = np.zeros((len(rows), 4), np.float32)
    origin = np.zeros((len(rows), 2))
    for_each(raw.FPDFText_GetCharBox, ctypes.c_int, indices, ink, 4)
    for_each(raw.FPDFText_GetLooseCharBox, ctypes.c_int, indices, advance, 1)
    for_each(raw.FPDFText_GetCharOrigin, ctypes.c_int, indices, origin, 2)
    ink = ink[:, [0, 2, 1, 3]]

    # Objects are numbered in the order of their first glyphs.
    _, firsts, inverse = np.unique(owners[rows], return_index=True, return_inverse=True)
    object_index = np.argsort(np.argsort(firsts))[inverse]
    fonts: dict[int | None, Font] = {}
    objects = [_text_object(text_page, indices[first], fonts) for first in np.sort(firsts)]
    font_numbers = {id(font): number for number, font in enumerate(fonts.values())}
    font = np.array([font_numbers[id(each.font)] for each in objects], int)[object_index]
    size = _true_sizes(np.array([each.size for each in objects])[object_index], ink, font)

    space_kind = np.where(generated, (codes == 32) * GUESSED_SPACE, WRITTEN_SPACE) * is_space
    space_before = np.where(rows > 0, space_kind[rows - 1], 0)
    previous = np.roll(ink, 1, 0)
    repeats = (ink == previous).all(1) & (np.arange(len(ink)) > 0)
    # If a ligature's letters come from /ActualText, each gets an equal slice of its box.
    is_slice = (np.abs(ink[:, 0] - previous[:, 2]) < 1e-3) & (ink[:, 1::2] == previous[:, 1::2]).all(1)
    repeats |= is_slice & (np.roll(codes[rows], 1) == ord("f")) & np.isin(codes[rows], list(b"filt"))
    glyphs = Glyphs(
        code=codes[rows],
        ink=ink,
        advance=advance.astype(float),
        origin=origin,
        size=size,
        object=object_index,
        font=font,
        space_before=space_before,
        space_after=np.append(space_kind, 0)[rows + 1] == WRITTEN_SPACE,
        unmapped=unmapped[rows],
        in_ligature=repeats | np.roll(repeats, -1),
        upright=np.ones(len(rows), bool),
    )
    return glyphs.select(np.isfinite(ink).all(1) & np.isfinite(size) & (size > 0)), objects


def upright_frame(page: Any, glyphs: Glyphs, objects: list[TextObject]) -> Frame:
    """The frame for the direction and the size of most of the painted glyphs."""
    painted = np.array([each.is_painted for each in objects], bool)[glyphs.object]
    page_rotation = page.get_rotation() // 90
    if not painted.any():
        return Frame(page.get_bbox(), 800 / max(page.get_size()), page_rotation, 0)
    directions = np.array([round(each.angle) % 4 for each in objects])[glyphs.object[painted]]
    direction = int(np.bincount(directions).argmax())
    # The bounds keep a page with only a title, or with a mass of microscopic text, at a workable scale.
    size = np.clip(np.median(glyphs.size[painted]), max(page.get_size()) / 4000, max(page.get_size()) / 25)
    return Frame(page.get_bbox(), EM / float(size), direction, (page_rotation - direction) % 4)


def _text_object(text_page: Any, index: int, fonts: dict[int | None, Font]) -> TextObject:
    handle = raw.FPDFText_GetTextObject(text_page.raw, index)
    font_handle = raw.FPDFTextObj_GetFont(handle)
    key = ctypes.cast(font_handle, ctypes.c_void_p).value
    if key not in fonts:
        fonts[key] = _font(font_handle)
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page.raw, index, matrix)
    a, b, c, d = matrix.a, matrix.b, matrix.c, matrix.d
    font_size = raw.FPDFText_GetFontSize(text_page.raw, index)
    # This is the height at right angles to the baseline, which neither a slant nor a stretch changes.
    size = abs(font_size * (a * d - b * c)) / (math.hypot(a, b) or 1)
    angle = math.atan2(b * font_size, a * font_size) / (math.pi / 2)

    mode = raw.FPDFTextObj_GetTextRenderMode(handle)
    red, green, blue, alpha = (ctypes.c_uint(255) for _ in range(4))
    raw.FPDFPageObj_GetFillColor(handle, red, green, blue, alpha)
    is_filled = mode == raw.FPDF_TEXTRENDERMODE_FILL
    return TextObject(
        handle,
        fonts[key],
        size,
        angle if math.isfinite(angle) else 0,
        color=(red.value, green.value, blue.value) if is_filled else None,
        is_painted=mode not in _UNPAINTED_MODES and not (is_filled and alpha.value == 0),
        marked_content_id=raw.FPDFPageObj_GetMarkedContentID(handle),
    )


def _font(handle: Any) -> Font:
    buffer = ctypes.create_string_buffer(256)
    raw.FPDFFont_GetBaseFontName(handle, buffer, len(buffer))
    name = re.sub(r"^[A-Z]{6}\+", "", buffer.value.decode("latin-1"))
    flags = max(raw.FPDFFont_GetFlags(handle), 0)
    return Font(
        name,
        bold=bool(_BOLD.search(name) or flags & _FORCE_BOLD_FLAG),
        italic=bool(_ITALIC.search(name) or flags & _ITALIC_FLAG),
        monospace=bool(_MONOSPACE.search(name.replace("nicode", "")) or flags & _FIXED_PITCH_FLAG),
        math=bool(_MATH.search(name)),
    )


def _true_sizes(size: np.ndarray, ink: np.ndarray, font: np.ndarray) -> np.ndarray:
    """A Type 3 font draws its glyphs at any scale, whatever its nominal size. Its size is taken from its ink."""
    extent = np.abs(ink[:, 2:] - ink[:, :2]).max(1)
    for number in np.unique(font):
        rows = font == number
        ratio = np.percentile(extent[rows] / np.maximum(size[rows], 1e-9), 80)
        if ratio > 4 or (0 < ratio < 0.08 and rows.sum() > 10):
            size[rows] *= ratio / 0.7
    return size
