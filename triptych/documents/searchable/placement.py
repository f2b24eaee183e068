"""Lays a block's words on the ink in its box. A parser gives only the block's box, so lines and words are found here.

Lengths are in pixels of the upright page.
"""

import math
import re
import unicodedata
from dataclasses import dataclass, replace

import numpy as np

from triptych.documents.layer.characters import RIGHT_TO_LEFT, UNSPACED
from triptych.documents.searchable.alignment import align
from triptych.documents.searchable.lines import InkLine, find_lines
from triptych.types import Box

# A line may break after any Chinese or Japanese character. A token keeps the space that follows it.
_TOKEN = re.compile(rf"(?:{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})\S)+)\s*")
# The width of the ink for each em of text, as a multiple of the line's height. Beyond these, it is not that text's.
_PLAUSIBLE_WIDTHS = (0.35, 3.0)


@dataclass(frozen=True)
class Word:
    """`bottom` is at the word's left end. On a skewed scan, the line falls by `slope` for each pixel to the right."""

    text: str
    left: float
    bottom: float
    width: float
    height: float
    slope: float


def place_words(ink: np.ndarray, box: Box, text: str) -> list[Word]:
    """Every word is placed: on the ink if that fits the text, and otherwise in even lines that fill the box."""
    text = "".join(each for each in text if each.isspace() or unicodedata.category(each) not in ("Cc", "Cs"))
    tokens = _TOKEN.findall(text)
    if not tokens:
        return []
    height, width = ink.shape
    left, top, right, bottom = (np.clip(box, 0, 1) * (width, height, width, height)).tolist()
    lines = find_lines(ink, (left, top, right, bottom))
    ems = sum(map(_ems, tokens))
    fit = sum(line.ink_width / line.height for line in lines) / ems
    if not _PLAUSIBLE_WIDTHS[0] < fit < _PLAUSIBLE_WIDTHS[1]:
        lines = _even_lines(left, top, max(right - left, 1), max(bottom - top, 1), ems)
    # Other scripts have no spaces to go by, or may change direction within a line.
    elif not UNSPACED.search(text) and not RIGHT_TO_LEFT.search(text) and (placed := _on_pieces(text.split(), lines)):
        return placed
    rows = [row for row in text.splitlines() if row.strip()]
    if len(rows) != len(lines):
        rows = _wrap(tokens, lines)
    is_right_to_left = 2 * len(RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))
    return [
        word
        for row, line in zip(rows, lines, strict=True)
        for word in _on_line(_from_left(row.split(), is_right_to_left), line)
    ]


def _on_pieces(words: list[str], lines: list[InkLine]) -> list[Word]:
    """Puts each word on its own piece of ink. It is empty if the pieces do not match the words."""
    pieces = [(line, piece) for line in lines for piece in line.pieces]
    widths = np.array([right - left for _, (left, right) in pieces])
    placed = []
    for piece_indices, word_indices in align(widths, np.array([_ems(word) for word in words])) or []:
        # A hyphenated word stays whole, on its first line.
        line = pieces[piece_indices.start][0]
        own = tuple(pieces[index][1] for index in piece_indices if pieces[index][0] is line)
        placed += _on_line(words[word_indices.start : word_indices.stop], replace(line, pieces=own))
    return placed


def _ems(text: str) -> float:
    """A rough width, which serves for most fonts. Spaces do not count."""
    return max(sum(map(_character_ems, text.strip())), 0.2)


def _character_ems(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    if unicodedata.east_asian_width(character) in "WF":
        return 1
    if character in "fijlrtI.,:;!'|()[]-":
        return 0.3
    return 0.75 if character.isupper() or character in "mw" else 0.52


def _even_lines(left: float, top: float, width: float, height: float, ems: float) -> list[InkLine]:
    # With n lines, each is height / n high, and holds width * n / height ems.
    count = max(round(math.sqrt(ems * height / width)), 1)
    step = height / count
    return [InkLine(top + (row + 0.9) * step, 0.8 * step, 0, ((left, left + width),)) for row in range(count)]


def _wrap(tokens: list[str], lines: list[InkLine]) -> list[str]:
    """Gives each line its share of the text that is left, by the width of its ink."""
    ends = np.cumsum([0, *map(_ems, tokens)])
    ink_left = sum(line.ink_width for line in lines)
    rows = []
    start = 0
    for line in lines[:-1]:
        share = (ends[-1] - ends[start]) * line.ink_width / ink_left
        misses = np.abs(ends[start:] - ends[start] - share)
        # If the line has about as many pieces of ink as its share has words, each piece is a word.
        count = len(line.pieces)
        if count >= len(misses) or misses[count] > 0.08 * share + misses.min():
            count = int(misses.argmin())
        rows.append("".join(tokens[start : start + count]))
        start += count
        ink_left -= line.ink_width
    return [*rows, "".join(tokens[start:])]


def _from_left(words: list[str], is_right_to_left: bool) -> list[str]:
    """The words in the order in which they stand. A run of words in the other direction keeps its own order."""
    runs: list[list[str]] = []
    was_opposite = False
    for word in words:
        is_opposite = any(map(str.isalpha, word)) and bool(RIGHT_TO_LEFT.search(word)) != is_right_to_left
        if is_opposite and was_opposite:
            runs[-1].insert(0, word)
        else:
            runs.append([word])
        was_opposite = is_opposite
    ordered = [word for run in runs for word in run]
    return ordered[::-1] if is_right_to_left else ordered


def _on_line(words: list[str], line: InkLine) -> list[Word]:
    if not words:
        return []
    ems = np.array([_ems(word) for word in words])
    spans = _split_at_gaps(line, ems)
    if spans is None:
        space = 0.3
        start = line.pieces[0][0]
        unit = (line.pieces[-1][1] - start) / (ems.sum() + space * (len(words) - 1))
        rights = start + unit * (np.cumsum(ems + space) - space)
        spans = np.stack([rights - unit * ems, rights], 1)
    return [
        Word(word, left, line.bottom + left * line.slope, right - left, line.height, line.slope)
        for word, (left, right) in zip(words, spans.tolist(), strict=True)
    ]


def _split_at_gaps(line: InkLine, ems: np.ndarray) -> np.ndarray | None:
    """[words, 2]: the line cut at its widest gaps. It is None if the parts do not have the words' proportions."""
    pieces = np.array(line.pieces)
    if len(pieces) < len(ems):
        return None
    gaps = pieces[1:, 0] - pieces[:-1, 1]
    cuts = np.sort(np.argsort(-gaps, kind="stable")[: len(ems) - 1])
    spans = np.stack([pieces[[0, *cuts + 1], 0], pieces[[*cuts, -1], 1]], 1)
    widths = spans[:, 1] - spans[:, 0]
    expected = ems * widths.sum() / ems.sum()
    return spans if np.all(np.abs(widths - expected) < 0.4 * expected + line.height) else None
