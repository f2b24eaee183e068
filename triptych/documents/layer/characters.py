"""Mends the characters that PDFs commonly give in a form of their own: symbol fonts, TeX's codes and loose accents."""

import re
import unicodedata

import numpy as np

from triptych.documents.layer.glyphs import Glyphs, TextObject
from triptych.documents.layer.shaped_scripts import is_shaped
from triptych.text.page import UNKNOWN

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
# Chinese and Japanese, which have no spaces between words.
UNSPACED = re.compile("[\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")

# By their codes in TeX's font of large delimiters and operators, which seldom has a map.
_TEX_LARGE = {
    "(": (0, 16, 18, 32), ")": (1, 17, 19, 33), "[": (2, 20, 34, 104), "]": (3, 21, 35, 105), "{": (8, 26, 40, 110),
    "}": (9, 27, 41, 111), "∑": (80, 88), "∏": (81, 89), "∫": (82, 90), "√": (112, 113, 114, 115),
}  # fmt: skip
_TEX_LARGE_BY_CODE = {code: character for character, codes in _TEX_LARGE.items() for code in codes}
TEX_LARGE_FONT = re.compile(r"(?i)^(cm|tx|px)ex|mathextension")
# By their fonts and codes, the symbols whose glyph names PDFium does not know.
_TEX_SYMBOLS = {
    ("CMSY", 104): "⟨", ("CMSY", 105): "⟩", ("LMMa", 104): "⟨", ("LMMa", 105): "⟩", ("CMSY", 48): "\u2032",
    ("CMSY", 107): "\u2225", ("CMMI", 96): "\u2113", ("CMMI", 15): "\u03f5", ("MSAM", 3): "□", ("MSAM", 4): "■",
}  # fmt: skip
# By their codes in TeX's text encodings, OT1 and T1.
_TEX_LIGATURES = {
    11: "ff",
    12: "fi",
    13: "fl",
    14: "ffi",
    15: "ffl",
    27: "ff",
    28: "fi",
    29: "fl",
    30: "ffi",
    31: "ffl",
}
# Word processors give the bullets of Symbol and Wingdings in the private use area.
_SYMBOLS = dict.fromkeys((0xF0B7, 0xF0A7, 0xF0D8, 0xF076, 0xF06E, 0xF06C, 0xF0A8), "•") | {0xF0FC: "✓", 0xAD: "-"}
_ACCENTS = {
    "\u00b4": "\u0301", "`": "\u0300", "\u02c6": "\u0302", "\u02dc": "\u0303", "\u00a8": "\u0308", "\u02c7": "\u030c",
    "\u02d8": "\u0306", "\u02d9": "\u0307", "\u02da": "\u030a", "\u02dd": "\u030b", "\u00af": "\u0304",
    "\u00b8": "\u0327", "\u02db": "\u0328",
}  # fmt: skip
_MAX_LIGATURE = 5
_ZERO_WIDTH = (0x200B, 0x200E, 0x200F, 0xFEFF)


def glyph_texts(glyphs: Glyphs, objects: list[TextObject], unsound: np.ndarray) -> list[str]:
    """Each glyph's text. It is empty for a glyph that has become part of another."""
    codes = glyphs.code.tolist()
    texts = [chr(min(code, 0x10FFFF)) for code in codes]
    for index in np.flatnonzero(unsound).tolist():
        texts[index] = UNKNOWN
    unusual = (glyphs.code > 126) | (glyphs.code == ord("`")) | unsound
    for index in np.flatnonzero(unusual).tolist():
        code = codes[index]
        if not texts[index]:
            continue
        if glyphs.unmapped[index] and TEX_LARGE_FONT.search(objects[glyphs.object[index]].font.name):
            texts[index] = _TEX_LARGE_BY_CODE.get(code, UNKNOWN)
        elif glyphs.unmapped[index] and (
            symbol := _TEX_SYMBOLS.get((objects[glyphs.object[index]].font.name[:4], code))
        ):
            texts[index] = symbol
        elif 0xF730 <= code <= 0xF739 or 0xF761 <= code <= 0xF77A:
            # Adobe's private codes for old-style digits and small capitals.
            texts[index] = chr(code - 0xF700)
        elif code in _TEX_LIGATURES and any(_is_letter_of_font(glyphs, texts, index, step) for step in (-1, 1)):
            texts[index] = _TEX_LIGATURES[code]
        elif code in _SYMBOLS:
            texts[index] = _SYMBOLS[code]
        elif code in _ZERO_WIDTH:
            texts[index] = ""
        elif 0xD800 <= code < 0xE000:
            _join_surrogates(texts, index)
        elif 0xFB00 <= code <= 0xFDFF or 0xFE70 <= code <= 0xFEFC or 0x2F00 <= code <= 0x2FD5:
            # Ligatures, Arabic's positional forms, and the radicals that stand in for Chinese characters.
            texts[index] = unicodedata.normalize("NFKC", texts[index])
    _join_right_to_left_ligatures(glyphs, texts)
    for index in np.flatnonzero(np.isin(glyphs.code, (ord("/"), 0x338))).tolist():
        _negate(glyphs, texts, index)
    for index in np.flatnonzero(unusual & ~glyphs.in_ligature & ~is_shaped(glyphs.code)).tolist():
        if texts[index] in _ACCENTS or (texts[index] and unicodedata.category(texts[index][0]) == "Mn"):
            _attach_accent(glyphs, texts, index)
    return texts


def _is_letter_of_font(glyphs: Glyphs, texts: list[str], index: int, step: int) -> bool:
    other = index + step
    return 0 <= other < len(texts) and texts[other].isalpha() and glyphs.font[other] == glyphs.font[index]


def _join_surrogates(texts: list[str], index: int) -> None:
    """PDFium may give a character beyond U+FFFF as its two halves in UTF-16."""
    pair = "".join(texts[index : index + 2]).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if len(pair) == 1 and pair != UNKNOWN:
        texts[index : index + 2] = [pair, ""]
    else:
        texts[index] = UNKNOWN


def _negate(glyphs: Glyphs, texts: list[str], index: int) -> None:
    """TeX draws a sign such as "not equal" as a slash over another."""
    centre = (glyphs.ink[index, 0] + glyphs.ink[index, 2]) / 2
    for other in (index + 1, index - 1):
        if 0 <= other < len(texts) and glyphs.ink[other, 0] < centre < glyphs.ink[other, 2]:
            negated = unicodedata.normalize("NFC", f"{texts[other]}\u0338")
            if texts[other] and len(negated) == 1:
                texts[other] = negated
                texts[index] = ""
                return


def _attach_accent(glyphs: Glyphs, texts: list[str], index: int) -> None:
    """Moves an accent onto the letter that it stands over or under."""
    mark = _ACCENTS.get(texts[index], texts[index])
    centre = (glyphs.ink[index, 0] + glyphs.ink[index, 2]) / 2
    rise = np.abs(glyphs.origin[:, 1] - glyphs.origin[index, 1])
    under = np.flatnonzero(
        (glyphs.origin[:, 0] <= centre) & (centre <= glyphs.advance[:, 2]) & (rise < 0.6 * glyphs.size)
    )
    letters = [other for other in under.tolist() if texts[other][:1].isalpha() and texts[other] not in _ACCENTS]
    if letters:
        other = min(letters, key=lambda other: abs(glyphs.ink[other, 0] + glyphs.ink[other, 2] - 2 * centre))
        texts[other] = unicodedata.normalize("NFC", texts[other].replace("\u0131", "i") + mark)
        texts[index] = ""
        if other == index + 1:
            glyphs.space_before[other] = glyphs.space_before[index]


def _join_right_to_left_ligatures(glyphs: Glyphs, texts: list[str]) -> None:
    """PDFium reverses right-to-left text a character at a time, and so also the characters inside one glyph."""
    rows = np.flatnonzero(glyphs.in_ligature)
    for group in np.split(rows, np.flatnonzero((glyphs.ink[rows[1:]] != glyphs.ink[rows[:-1]]).any(1)) + 1):
        text = "".join(texts[index] for index in group[::-1])
        if not RIGHT_TO_LEFT.search(text):
            continue
        for index in group:
            texts[index] = ""
        # Some programs give a whole word's text to one of its glyphs, and then no glyph can be trusted.
        if len(text) <= _MAX_LIGATURE:
            # The ligature of lam and alef begins with the lam, in whichever order it came.
            texts[group[0]] = re.sub("^([\u0622\u0623\u0625\u0627])\u0644$", "\u0644\\1", text)
