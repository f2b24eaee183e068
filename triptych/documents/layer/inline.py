"""Writes lines as text: in reading order, with scripts, formulas and links, and with broken words mended."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from triptych.documents.layer.characters import RIGHT_TO_LEFT, UNSPACED
from triptych.documents.layer.formulas import is_variable, math_runs
from triptych.documents.layer.latex import to_latex
from triptych.documents.layer.lines import LEADER, NUMBERING, Line
from triptych.documents.layer.words import SPACE, Word
from triptych.text.markdown import MATH, escape
from triptych.text.page import UNKNOWN

_HYPHENS = "-\u2010"
# A word that is broken before one of these is no compound.
_SUFFIX = re.compile(r"(?:[ts]ions?|ings?|ments?|ed|ers?|ly|it(?:y|ies)|ties|ness|[ai]ble|[ae]nces?|t?ives?|al|ous)\b")
_COMPOUND_STARTS = frozenset(["self", "well", "non", "cross", "high", "low", "long", "short", "half", "full", "real"])
_COMPOUND_ENDS = frozenset(
    ["based", "specific", "level", "like", "scale", "driven", "related", "free", "known", "wide"]
)
_HANGUL = re.compile("[\uac00-\ud7a3]")
_MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")


@dataclass(frozen=True)
class _Span:
    """`style` is empty, `sup`, `sub`, `del` or `math`."""

    text: str
    style: str = ""
    link: str = ""


class InlineWriter:
    """It knows the page's words, which tell a broken word from a compound."""

    def __init__(self, lines: Sequence[Line]) -> None:
        # Few programs hyphenate text that is not justified.
        rights = Counter(round(line.box.right) for line in lines if line.is_long)
        flush = sum(count for right, count in rights.items() if count + rights[right - 1] + rights[right + 1] > 3)
        self._is_justified = flush > 0.45 * rights.total()
        # Korean may break a line inside a word. Only a space at the line's end tells, if the PDF keeps such spaces.
        self._keeps_end_spaces = sum(line.words[-1].has_trailing_space for line in lines) > len(lines) / 5
        text = " ".join(line.text for line in lines).lower()
        self._whole_words = set(re.findall(r"(?<![\w-])(?<!- )\w+(?:-\w+)*(?![\w-])", text))

    def markdown(self, lines: Sequence[Line], right_edge: float | None = None) -> str:
        """A line that ends well before `right_edge`, as in an address, keeps its line break."""
        spans = self._spans(lines, right_edge)
        has_math = any(span.style == "math" for span in spans)
        out = ""
        for link, group in groupby(spans, lambda span: span.link):
            text = "".join(_markdown(span, has_math, bool(link)) for span in group)
            is_address = "." in text and link.rstrip("/").endswith(text.replace("\\", "").strip().rstrip("/"))
            if link and text.strip() and not is_address:
                # An exclamation mark before the bracket would make an image of the link.
                out = re.sub(r"!$", r"\\!", out) + f"[{text}]({link})"
            else:
                out += text
        return re.sub(r"(?m)^(?=[-+] )", r"\\", out)

    def cell_text(self, lines: Sequence[Line]) -> str:
        """It is plain, apart from LaTeX. Struck-out text gets Unicode's combining stroke."""
        marks = {"sup": "$^{{{}}}$", "sub": "$_{{{}}}$", "math": "${}$", "": "{}"}
        return "".join(
            "".join(f"{each}\u0336" for each in span.text)
            if span.style == "del"
            else marks[span.style].format(span.text)
            for span in self._spans(lines, None)
        )

    def _spans(self, lines: Sequence[Line], right_edge: float | None) -> list[_Span]:
        spans = _line_spans(lines[0])
        for previous, line in pairwise(lines):
            following = _line_spans(line)
            last = spans[-1]
            separator = self._separator(last.text, following[0].text)
            is_korean = _HANGUL.match(last.text[-1]) and _HANGUL.match(following[0].text)
            is_cut_short = right_edge is not None and (
                ends_early(previous, line, right_edge) or _is_entry(previous, line)
            )
            if is_korean and self._keeps_end_spaces and not (previous.words[-1].has_trailing_space or is_cut_short):
                separator = ""
            if separator is None:
                spans[-1] = replace(last, text=last.text[:-1])
            elif separator:
                link = last.link if last.link == following[0].link else ""
                spans.append(_Span("\n" if is_cut_short else " ", link=link))
            spans += following
        return _merged(spans)

    def _separator(self, before: str, after: str) -> str | None:
        """What goes between two lines. None means that the first line's hyphen goes too."""
        if UNSPACED.match(before[-1]) and UNSPACED.match(after[0]):
            return ""
        if before[-1] not in _HYPHENS + "/\u2013\u2014" or len(before) < 2 or before[-2] == " ":
            return " "
        start = re.search(r"[^\W\d]+(?=.$)", before)
        end = re.match(r"[^\W\d]+", after)
        if before[-1] not in _HYPHENS or not start or not end:
            return ""
        first = start[0].lower()
        second = end[0].lower()
        if first + second in self._whole_words:
            return None
        if second in ("and", "or"):
            return " "
        if not end[0].islower() or f"{first}-{second}" in self._whole_words:
            return ""
        # A browser breaks words with the Unicode hyphen, and people type the ASCII one.
        if _SUFFIX.match(second) or before[-1] == "\u2010":
            return None
        are_words = {first, second} <= self._whole_words and min(len(first), len(second)) > 3
        is_compound = (
            are_words or first in _COMPOUND_STARTS or second in _COMPOUND_ENDS or "-" in before.split()[-1][:-1]
        )
        return None if not is_compound and (self._is_justified or min(len(first), len(second)) < 4) else ""


def ends_early(line: Line, following: Line, right_edge: float) -> bool:
    """Whether the next line's first word would have fitted on this one."""
    if line.is_right_to_left:
        return line.box.width < 0.7 * following.box.width
    first = following.tokens[0]
    width = following.size if UNSPACED.match(first[0].text) else first[-1].box.right - first[0].box.left
    return right_edge - line.box.right > width + 1.2 * line.size


def _is_entry(line: Line, following: Line) -> bool:
    """The lines of an address, or of labelled values, are short, and each begins afresh."""
    is_short = len(line.tokens) <= 5 and line.box.width < 16 * line.size
    return is_short and (following.text[0].isupper() or following.text[0].isdigit())


def _markdown(span: _Span, has_math: bool, is_link: bool) -> str:
    if span.style == "math":
        return escape(f"${span.text}$")
    # Dollar signs in the page's own text must not pair up as a formula.
    if has_math or re.search(MATH, span.text):
        text = r"\$".join(map(escape, span.text.split("$")))
    else:
        text = escape(span.text)
    if is_link:
        text = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", text)
    if span.style == "del":
        return f"~~{text}~~"
    return f"<{span.style}>{text}</{span.style}>" if span.style else text


def _line_spans(line: Line) -> list[_Span]:
    if RIGHT_TO_LEFT.search(line.text):
        return [_Span(_logical_order(line))]
    # Most lines are plain, and this is several times faster.
    if not any(word.link or word.is_struck_out or word.latex or line.is_script(word) for word in line.words):
        return [_Span(LEADER.sub(" … ", line.text))]
    formulas = {run.start: run for run in math_runs(line)}
    spans: list[_Span] = []
    index = 0
    while index < len(line.tokens):
        run = formulas.get(index, range(index, index + 1))
        words = [word for token in line.tokens[run.start : run.stop] for word in token]
        if index:
            style = "del" if spans[-1].style == "del" and words[0].is_struck_out else ""
            spans.append(_Span(" ", style, spans[-1].link if spans[-1].link == words[0].link else ""))
        is_numbering = not index and len(run) > 1 and NUMBERING.fullmatch(line.text.split()[0])
        if index in formulas and is_numbering:
            formulas[1] = run[1:]
        elif index in formulas and _needs_latex(words, line):
            latex, punctuation = re.findall(r"(?s)^(.*?)([.,;:]?)$", to_latex(words).strip())[0]
            spans += [_Span(latex, "math"), _Span(punctuation)] if punctuation else [_Span(latex, "math")]
            index = run.stop
            continue
        spans += [_Span(word.text, _style(word, line), word.link) for word in _without_unknown_marks(line, index)]
        index += 1
    # The text of a line's last word must be in one span, for the test of a hyphen.
    return [replace(span, text=LEADER.sub(" … ", span.text)) for span in _merged(spans)]


def _merged(spans: list[_Span]) -> list[_Span]:
    grouped = groupby(spans, lambda span: (span.style, span.link))
    return [_Span("".join(span.text for span in group), *key) for key, group in grouped]


def _without_unknown_marks(line: Line, index: int) -> list[Word]:
    """A token's words, without a footnote mark at its end whose character is unknown. A model would skip it too."""
    token = line.tokens[index]
    last_alnum = max((position for position, word in enumerate(token) if word.text[0].isalnum()), default=0)
    ending = [word for word in token[last_alnum + 1 :] if not (word.text == UNKNOWN and _style(word, line) == "sup")]
    return token[: last_alnum + 1] + ending


def _needs_latex(words: list[Word], line: Line) -> bool:
    """A run with nothing stacked and no scripts reads as well as plain text."""
    has_base = any(is_variable(word) and not line.is_script(word) for word in words)
    return any(word.latex or (line.is_script(word) and (has_base or is_variable(word))) for word in words)


def _style(word: Word, line: Line) -> str:
    if word.is_struck_out:
        return "del"
    if not line.is_script(word) or word.text in "®™©•" or re.search(r"[^\W\d]{5}", word.text):
        return ""
    return "sup" if word.baseline < line.baseline else "sub"


def _logical_order(line: Line) -> str:
    """From the order in which the line is seen to that in which it is read. Numbers and Latin words keep their own."""
    pieces: list[str] = []
    right = line.words[0].box.left
    for word in line.words:
        if word.box.left - right > SPACE * 0.8 * line.size:
            pieces.append(" ")
        pieces += [word.text] if RIGHT_TO_LEFT.match(word.text) else word.text
        right = max(right, word.box.right)
    # One letter for each piece: R for right to left, L for Latin, D for a digit, and otherwise the piece itself.
    kinds = "".join(
        "R" if RIGHT_TO_LEFT.match(piece) else "D" if piece.isdigit() else "L" if piece.isalpha() else piece[0]
        for piece in pieces
    )
    if line.is_right_to_left:
        forward = [
            match.span()
            for match in re.finditer(r"L(?:[^R]*[LD])?|\+D[D -]*D|(?<![^ ])-D[D.,]*|D+(?:[.,:/-]D+)*%?", kinds)
        ]
        return _reversed(pieces, forward)
    out = ""
    done = 0
    for run in re.finditer(r"R(?:[^L]*R)?", kinds):
        numbers = [match.span() for match in re.finditer(r"D+(?:[.,:/-]D+)*", run[0])]
        out += "".join(pieces[done : run.start()]) + _reversed(pieces[run.start() : run.end()], numbers)
        done = run.end()
    return out + "".join(pieces[done:])


def _reversed(pieces: list[str], forward: list[tuple[int, int]]) -> str:
    """Reverses the pieces, but for the order inside each of the `forward` ranges."""
    units = list(pieces)
    for start, end in reversed(forward):
        units[start:end] = ["".join(pieces[start:end])]
    text = "".join(reversed(units))
    # Some programs give a bracket's shape, and others its meaning. The right one opens before it closes.
    first_bracket = re.search(r"[()\[\]]", text)
    return (
        text.translate(_MIRRORED) if first_bracket and first_bracket[0] in ")]" and re.search(r"[(\[]", text) else text
    )
