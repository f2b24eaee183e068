"""Groups a column's lines into paragraphs, and says what each is: a heading, a list item, code, a formula and so on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from triptych.documents.layer.characters import RIGHT_TO_LEFT
from triptych.documents.layer.formulas import EQUATION_NUMBER, is_formula
from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.inline import ends_early
from triptych.documents.layer.lines import BULLET, LEADER, NUMBERING, Line
from triptych.documents.layer.tables import CAPTION
from triptych.text.page import Label

SENTENCE_END = re.compile(r"[.!?:。！？؟][\"'”’)\]]?\d{0,2}$")  # noqa: RUF001
_SECTION_NUMBER = re.compile(r"(\d{1,2}(?:\.\d{1,2})*)\.? +\S")
_CODE = re.compile(r"[{};]$|[=+]=|\w\(|\w\[|\s=\s|^(def|import|return|class|function|#|//|\$)\s")


@dataclass(eq=False)
class Paragraph:
    """`level` is a heading's, from 1. `right_edge` is that of the column."""

    lines: list[Line]
    right_edge: float
    label: Label = "text"
    level: int = 0

    @property
    def box(self) -> Rect:
        return union(box for line in self.lines for box in (line.box, line.ink))


@dataclass(frozen=True)
class BodyStyle:
    """The page's running text. `leading` is the distance between its baselines, in font sizes."""

    size: float
    leading: float
    is_bold: bool
    is_monospace: bool
    page: Rect

    @classmethod
    def of(cls, columns: Sequence[Sequence[Line]], page: Rect) -> "BodyStyle":
        lines = [line for column in columns for line in column]
        # Captions and footnotes may outweigh the body, which is then the largest text that has a fair share.
        sizes = sorted(line.size for line in lines if line.is_long and not line.is_bold for _ in line.text)
        size = sizes[int(len(sizes) * 0.7)] if len(sizes) > 80 else EM
        pitches = [
            (below.baseline - above.baseline) / above.size
            for column in columns
            for above, below in pairwise(column)
            if above.is_long
            and not SENTENCE_END.search(above.text)
            and not below.text[0].isupper()
            and not marker(below)
        ]
        pitches = [pitch for pitch in pitches if 0.8 < pitch < 2.6]
        total = sum(len(line.text) for line in lines)
        return cls(
            size,
            median(pitches) if pitches else 1.3,
            is_bold=sum(len(line.text) for line in lines if line.is_bold) > 0.7 * total,
            is_monospace=sum(len(line.text) for line in lines if line.is_monospace) > 0.85 * total,
            page=page,
        )


def marker(line: Line) -> str:
    """The bullet or the number with which a list's item begins."""
    if len(line.tokens) < 2:
        return line.text[0] if line.text[0] == "•" and len(line.text) > 1 else ""
    if line.is_right_to_left:
        last = line.text.split()[-1]
        return last if BULLET.fullmatch(last) else last[1:] + "." if re.fullmatch(r"\.\d{1,3}", last) else ""
    first = line.text.split()[0]
    # A dash or a star before a number is its sign, or a note's mark.
    if first in "-\u2013\u2014*\u2217" and re.match(r"[$€£]?\d", line.text.split()[1]):
        return ""
    is_word_bullet = first == "o" and line.words[0].font != line.words[1].font
    if BULLET.fullmatch(first) or NUMBERING.fullmatch(first) or is_word_bullet:
        return first
    return "•" if first[0] == "•" else ""


def without_equation_number(line: Line) -> tuple[Line, str]:
    if len(line.tokens) > 1 and EQUATION_NUMBER.fullmatch(number := line.text.split()[-1]):
        body = Line(word for token in line.tokens[:-1] for word in token)
        if line.tokens[-1][0].box.left - body.box.right > 0.9 * EM:
            return body, number[1:-1]
    return line, ""


def find_paragraphs(lines: Sequence[Line], column: Rect, style: BodyStyle) -> list[Paragraph]:
    """The lines follow each other down one column, whose text lies within `column`."""
    paragraphs: list[Paragraph] = []
    has_code = not style.is_monospace or sum(bool(_CODE.search(line.text)) for line in lines) > len(lines) / 4
    for line in lines:
        last = paragraphs[-1] if paragraphs else None
        continues = last is not None and last.label == "text" and _continues(last, line, style)
        if has_code and line.is_monospace and not (continues and last and _is_prose(last.lines[-1], line, column)):
            if last and last.label == "code" and line.baseline - last.lines[-1].baseline < 4.2 * line.size:
                last.lines.append(line)
            else:
                paragraphs.append(Paragraph([line], column.right, "code"))
        elif _is_display_formula(line, last if continues else None):
            paragraphs.append(Paragraph([line], column.right, "formula"))
        elif last and continues:
            last.lines.append(line)
        else:
            paragraphs.append(Paragraph([line], column.right))
    for paragraph in paragraphs:
        if paragraph.label == "code" and not any(_CODE.search(line.text) for line in paragraph.lines):
            paragraph.label = "code" if len(paragraph.lines) > 1 else "text"
        if paragraph.label == "text":
            _classify(paragraph, style)
    return paragraphs


def _is_prose(above: Line, line: Line, column: Rect) -> bool:
    """A line of a paragraph may be all in a code font, as a long URL is."""
    return not above.is_monospace and not ends_early(above, line, column.right)


def _is_display_formula(line: Line, continued: Paragraph | None) -> bool:
    body, number = without_equation_number(line)
    if not is_formula(body) or (marker(line) and not number):
        return False
    is_in_text = continued and abs(line.box.left - continued.lines[-1].box.left) < 2.1 * EM
    return bool(number) or not is_in_text


def _continues(paragraph: Paragraph, line: Line, style: BodyStyle) -> bool:
    above = paragraph.lines[-1]
    pitch = (line.baseline - above.baseline) / max(line.size, above.size)
    tags = [each.words[-1].tag for each in (above, line)]
    if pitch > 2.7 or abs(line.size / above.size - 1) > 0.07 or line.box.x_overlap(above.box) < -3 * EM:
        return False
    if LEADER.search(above.text):
        return False
    is_short = ends_early(above, line, paragraph.right_edge)
    is_ended = bool(SENTENCE_END.search(above.text))
    shift = line.box.left - above.box.left
    if line.is_right_to_left:
        shift = above.box.right - line.box.right
    if own := marker(line):
        is_clear = BULLET.fullmatch(own) and own not in "-\u2013\u2014"
        is_outdented = marker(paragraph.lines[0]) and line.box.left < paragraph.lines[0].box.left + 0.5 * EM
        if is_clear or is_outdented or is_short or is_ended or abs(shift) > 0.5 * EM or above.is_bold:
            return False
    if tags[0] and tags[1] and tags[0].paragraph and tags[1].paragraph:
        if tags[0].paragraph == tags[1].paragraph:
            return pitch < style.leading + 0.8
        if is_ended or is_short or tags[0].role != tags[1].role:
            return False
    runs_on = not is_short and not is_ended and not line.text[0].isupper()
    # A line with a formula in it stands further off, and large type has a leading of its own.
    max_pitch = 1.15 * max(style.leading, 1.25 if line.size > 1.1 * style.size else 0)
    if not is_short and not is_ended and above.is_long:
        max_pitch = style.leading * (1.7 if runs_on else 1.35)
    if pitch > max_pitch + 0.03 or (line.is_bold != above.is_bold and (is_short or is_ended or not runs_on)):
        return False
    if CAPTION.match(line.text) and (is_short or is_ended):
        return False
    is_centred = abs(line.box.x - above.box.x) < 0.3 * EM and abs(shift) > 0.3 * EM
    is_right_aligned = abs(line.box.right - above.box.right) < 1 and abs(shift) > 3.5 * EM
    if is_centred or is_right_aligned:
        return not is_ended
    if is_short and is_ended and (above.is_long or marker(paragraph.lines[0])):
        return False
    if abs(shift) < 0.6 * EM:
        return not (is_short and len(paragraph.lines) == 1 and marker(above))
    # Only a paragraph's first line is indented otherwise than the rest.
    return (len(paragraph.lines) == 1 and abs(shift) < 5 * EM and not (is_short and shift < 0)) or runs_on


def _classify(paragraph: Paragraph, style: BodyStyle) -> None:
    first = paragraph.lines[0]
    tag = first.words[-1].tag
    text = " ".join(line.text for line in paragraph.lines)
    caption = CAPTION.match(text)
    if tag and tag.heading_level and len(text) < 300:
        paragraph.label = "heading"
        paragraph.level = tag.heading_level
    elif caption and (caption["end"] is not None or first.words[0].font.bold or first.size < 0.96 * style.size):
        paragraph.label = "caption"
    elif level := _heading_level(paragraph, text, style):
        paragraph.label = "title" if level == 1 else "heading"
        paragraph.level = level
    elif _is_footnote(first, style):
        paragraph.label = "footnote"
    elif marker(first):
        paragraph.label = "list_item"
    elif all(word.is_form_entry for line in paragraph.lines for word in line.words):
        paragraph.label = "form_value"


def _heading_level(paragraph: Paragraph, text: str, style: BodyStyle) -> int:
    """It is 0 for what is no heading."""
    first = paragraph.lines[0]
    ratio = first.size / style.size
    letters = sum(map(str.isalpha, text))
    if (
        len(paragraph.lines) > 3
        or len(text) > 200
        or letters < max(2, len(text) / 3)
        or BULLET.fullmatch(marker(first))
    ):
        return 0
    number = None if RIGHT_TO_LEFT.search(text) else _SECTION_NUMBER.match(text)
    is_sentence = text.endswith((".", ",", ";")) and len(text.split()) > 3
    is_bold = all(line.is_bold for line in paragraph.lines) and not style.is_bold
    is_capitals = (
        sum(map(str.isupper, text)) == letters and len(paragraph.lines) == 1 and letters > 5 and ":" not in text
    )
    is_subsection = number and "." in number[1] and len(paragraph.lines) == 1 and len(text) < 70
    stands_out = is_bold or is_capitals or is_subsection
    is_plain_heading = (
        stands_out
        and ratio > (0.72 if is_capitals else 0.92)
        and len(text) < 110
        and not re.search(r": *\S*\d|\d[.,]\d\d\b.?$", text)
    )
    if not (ratio > 1.35 or (not is_sentence and (ratio > 1.12 or is_plain_heading))):
        return 0
    if number:
        return min(number[1].count(".") + 2, 6)
    return 1 if ratio > 1.55 else 2 if ratio > 1.12 else 3


def _is_footnote(line: Line, style: BodyStyle) -> bool:
    is_marked = line.is_script(line.words[0]) or re.match(r"[*†‡]|\d{1,2}\)? ", line.text)
    return bool(is_marked) and line.size < 0.93 * style.size and line.box.top > 0.6 * style.page.height
