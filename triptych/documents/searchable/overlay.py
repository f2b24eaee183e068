"""Writes one page's invisible text as PDF operators. This runs in a PDFium process."""

import ctypes
import re
import unicodedata
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pypdfium2.raw as raw
from PIL import Image

from triptych.documents.layer.characters import RIGHT_TO_LEFT, UNSPACED
from triptych.documents.layer.geometry import unrotate
from triptych.documents.searchable.font import ADVANCE, DESCENT
from triptych.documents.searchable.placement import Word, place_words
from triptych.documents.searchable.text import ScannedText
from triptych.media.pages.ink import find_ink
from triptych.media.pages.pdfium import Pdf
from triptych.types import Box

_DPI = 150
# As a share of the page's sides. A parser's boxes are no more exact than this.
_SLACK = 0.005
# If the text layer has this share of a block's words, the others are the model's misreadings.
_SOUND_SHARE = 0.7
_TERM = re.compile(rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})\w)+")


@dataclass(frozen=True)
class Overlay:
    """`content` is compressed. Its text is in two-byte codes, of which 1 is the first of `characters`."""

    index: int
    content: bytes
    characters: str


def page_overlay(pdf: Pdf, text: ScannedText) -> Overlay:
    with pdf.page(text.index) as page:
        layer = page.get_textpage()
        regions = []
        for box, words in text.regions:
            known = Counter(_terms(_layer_text(page, layer, box)))
            wanted = Counter(_terms(words))
            if not known or (known & wanted).total() < _SOUND_SHARE * wanted.total():
                regions.append((box, words, known))
        if not regions:
            return Overlay(text.index, b"", "")
        scale = pdf.describe(page, layer, text.index, _DPI).scale
        image: Image.Image = page.render(scale).to_pil()
        ink = np.rot90(find_ink(image, max(image.size)), text.rotation)
        matrix = _pixels_to_pdf(page, ink.shape, text.rotation)
    placed = []
    for box, words, known in regions:
        for word in place_words(ink, unrotate(box, -text.rotation % 4), words):
            terms = Counter(_terms(word.text))
            if terms and terms <= known:
                known -= terms
            else:
                placed.append(word)
    characters = "".join(dict.fromkeys("".join(f"{word.text} " for word in placed)))
    codes = {character: f"{code:04x}" for code, character in enumerate(characters, 1)}
    # Render mode 3 neither fills nor strokes.
    operators = [" ".join(f"{value:.6f}" for value in matrix) + " cm BT 3 Tr"]
    operators += [_show(word, codes) for word in placed]
    return Overlay(text.index, zlib.compress("\n".join([*operators, "ET"]).encode()), characters)


def _terms(text: str) -> list[str]:
    return _TERM.findall(unicodedata.normalize("NFKC", text).casefold())


def _to_pdf(page: Any, x: float, y: float) -> np.ndarray:
    """From fractions of the page as it is displayed. That takes in its /Rotate and its /CropBox."""
    grid = 100_000  # PDFium maps from whole pixels, so it is given a very large page.
    point = (ctypes.c_double(), ctypes.c_double())
    raw.FPDF_DeviceToPage(page, 0, 0, grid, grid, 0, round(x * grid), round(y * grid), *point)
    return np.array([each.value for each in point])


def _layer_text(page: Any, layer: Any, box: Box) -> str:
    corners = [_to_pdf(page, box[0] - _SLACK, box[1] - _SLACK), _to_pdf(page, box[2] + _SLACK, box[3] + _SLACK)]
    return layer.get_text_bounded(*np.min(corners, 0).tolist(), *np.max(corners, 0).tolist())


def _pixels_to_pdf(page: Any, shape: tuple[int, ...], rotation: int) -> list[float]:
    """The matrix from the upright image's pixels, with y pointing down."""
    height, width = shape
    origin, right, down = (_to_pdf(page, *unrotate((x, y, x, y), rotation)[:2]) for x, y in ((0, 0), (1, 0), (0, 1)))
    return [*(right - origin) / width, *(down - origin) / height, *origin]


def _show(word: Word, codes: dict[str, str]) -> str:
    """The text matrix stretches the word over its box. A space follows it, for readers that do not look at gaps."""
    across = word.width / (len(word.text) * ADVANCE / 1000)
    baseline = word.bottom - word.height * DESCENT / 1000
    matrix = (across, across * word.slope, word.height * word.slope, -word.height, word.left, baseline)
    shown = "".join(codes[character] for character in f"{_as_seen(word.text)} ")
    return " ".join(f"{value:.2f}" for value in matrix) + f" Tm <{shown}> Tj"


def _as_seen(word: str) -> str:
    """A PDF has its letters from left to right, and readers turn Arabic and Hebrew back. Numbers keep their order."""
    if not RIGHT_TO_LEFT.search(word):
        return word
    return "".join(reversed(re.findall(r"\d+(?:[.,:/-]\d+)*|[A-Za-z]+|.", word)))
