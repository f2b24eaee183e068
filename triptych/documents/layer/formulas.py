"""Finds mathematics among a page's words.

A fraction, a root, or an operator with its limits becomes one word, so that a formula is a single line like any other.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.glyphs import Font
from triptych.documents.layer.latex import COMMANDS, FUNCTIONS, to_latex
from triptych.documents.layer.lines import Line, joined
from triptych.documents.layer.words import Word
from triptych.text.page import UNKNOWN

EQUATION_NUMBER = re.compile(r"\((\d{1,3}(\.\d+)*[a-z]?|[A-Z]\.?\d+)\)")
_RELATION = re.compile("[=<>≤≥≠≈≡∼≃≅∝∈⊂⊆→⇒⇔↦]")  # noqa: RUF001
_OPERATORS = {"∑", "∏", "∫", "∬", "∮", "⋃", "⋂", "lim", "max", "min"}  # noqa: RUF001
_MATH_LETTER = re.compile("[\u0391-\u03c9\u03d1\u03d5\u03f5\u210e\U0001d400-\U0001d7cb]")
_SHORT_WORDS = frozenset("am an as at be by do he if in is it no of on or so to us we et al vs".split())  # noqa: SIM905
_MAX_BARS = 300


def is_variable(word: Word) -> bool:
    if word.latex:
        return True
    if word.text.isascii() and not (word.font.italic or word.font.math):
        return False
    letters = re.findall(r"[^\W\d]+", word.text)
    if not letters:
        return False
    if word.font.math:
        return all(len(each) <= 4 for each in letters)
    is_short = all(len(each) <= 2 and each.lower() not in _SHORT_WORDS for each in letters)
    return is_short and (word.font.italic or bool(_MATH_LETTER.match(letters[0])))


def math_runs(line: Line) -> list[range]:
    """The runs of tokens that could be mathematics: variables, with the numbers and operators around them."""
    if not any(map(is_variable, line.words)):
        return []
    runs = []
    start = 0
    for fits, group in groupby(_fits_in_math(token, line) for token in line.tokens):
        end = start + len(list(group))
        if fits and any(is_variable(word) for token in line.tokens[start:end] for word in token):
            runs.append(range(start, end))
        start = end
    return runs


def is_formula(line: Line) -> bool:
    """Whether the whole line is one formula."""
    if not (_RELATION.search(line.text) or any(word.latex for word in line.words)):
        return False
    if not any(is_variable(word) or word.text in COMMANDS for word in line.words):
        return False
    return all(_fits_in_math(token, line) for token in line.tokens)


def needs_model(line: Line) -> bool:
    """Scripts are plain from their positions, but anything stacked is only a guess."""
    return any(word.latex or UNKNOWN in word.text for word in line.words)


def stack_formulas(words: list[Word], rules: list[Rect]) -> tuple[list[Word], list[Rect]]:
    """Returns the words, and the horizontal rules that are not parts of formulas."""
    if not any(is_variable(word) or word.text == "=" for word in words):
        return words, rules
    bars = set()
    # An inner bar is shorter than the one around it.
    for bar in sorted((rule for rule in rules if rule.width < 35 * EM), key=lambda rule: rule.width)[:_MAX_BARS]:
        near = [word for word in words if abs(word.box.y - bar.y) < 3 * EM and word.box.x_overlap(bar) > -1.5 * EM]
        if stacked := _root(bar, near) or _fraction(bar, near):
            words = _replaced(words, *stacked)
            bars.add(bar)
    for operator in [word for word in words if word.text in _OPERATORS]:
        if operator in words and (stacked := _with_limits(operator, words)):
            words = _replaced(words, *stacked)
    return words, [rule for rule in rules if rule not in bars]


def stack_matrices(lines: list[Line]) -> list[Line]:
    """Makes one word of the rows beside a tall bracket. Their LaTeX is rough, and is for a model to better."""
    for bracket in [word for line in lines for word in line.words if _is_tall_bracket(word)]:
        beside = [
            line
            for line in lines
            if bracket.box.top - EM / 2 < line.box.y < bracket.box.bottom + EM / 2 and not line.is_long
        ]
        group = [line for line in beside if bracket in line.words]
        while group and (
            more := [
                line
                for line in beside
                if line not in group and line.box.x_overlap(union(each.box for each in group)) > -1.6 * EM
            ]
        ):
            group += more
        if len(group) > 1:
            rows = sorted(group, key=lambda line: line.order)
            words = joined(group).words
            latex = r" \quad ".join(to_latex(row.words) for row in rows)
            word = _stacked(words, latex, union(each.box for each in words).y + bracket.size / 4, bracket.size)
            lines = [line for line in lines if line not in group] + [Line([word])]
    return lines


def _is_tall_bracket(word: Word) -> bool:
    return word.font.math and not word.latex and word.box.height > 1.7 * word.size and word.text not in _OPERATORS


def _fits_in_math(token: Sequence[Word], line: Line) -> bool:
    has_variable = any(map(is_variable, token))
    for word in token:
        if word.is_form_entry or word.text in "□■":
            return False
        if is_variable(word) or (has_variable and line.is_script(word)):
            continue
        for name in re.findall(r"[^\W\d]+", word.text):
            # A lone upright letter is a variable too, but for the English words.
            is_letter = len(name) == 1 and (name not in "aAI" or has_variable or word.font.bold)
            if not (name in FUNCTIONS or is_letter or (has_variable and len(name) <= 3 and "-" not in word.text)):
                return False
    return True


def _stacked(parts: Sequence[Word], latex: str, baseline: float, size: float) -> Word:
    first = min(parts, key=lambda word: word.order)
    text = "".join(word.text for word in parts)
    box = union(word.box for word in parts)
    return replace(first, text=text, box=box, baseline=baseline, size=size, font=Font(math=True), latex=latex)


def _replaced(words: list[Word], parts: list[Word], word: Word) -> list[Word]:
    return [each for each in words if each not in parts] + [word]


def _root(bar: Rect, near: list[Word]) -> tuple[list[Word], Word] | None:
    signs = [
        word for word in near if word.text == "√" and abs(word.box.right - bar.left) + abs(word.box.top - bar.y) < 4
    ]
    if not signs:
        return None
    area = Rect(bar.left, bar.y, bar.right, signs[0].box.bottom)
    inside = [word for word in near if area.holds_centre(word.box)]
    if not inside:
        return None
    main = max(inside, key=lambda word: word.size)
    parts = [signs[0], *inside]
    # Punctuation after the root may be one word with what is under it.
    last = max(inside, key=lambda word: word.box.right)
    after = last.text[-1] if last.box.right > bar.right + 1.5 and last.text[-1] in ".,;:)" else ""
    radicand = [replace(word, text=word.text[:-1]) if word is last and after else word for word in inside]
    return parts, _stacked(parts, rf"\sqrt{{{to_latex(radicand)}}}{after}", main.baseline, main.size)


def _fraction(bar: Rect, near: list[Word]) -> tuple[list[Word], Word] | None:
    """An underline or a table's rule has text on both sides too, but is not centred on it and flanked by a formula."""
    over_bar = [word for word in near if word.box.x_overlap(bar) > min(word.box.width, bar.width) / 2]
    numerator = _nearest_row([word for word in over_bar if word.box.y < bar.y], bar)
    denominator = _nearest_row([word for word in over_bar if word.box.y > bar.y], bar)
    if not numerator or not denominator:
        return None
    parts = numerator + denominator
    size = max(word.size for word in parts)
    boxes = [union(word.box for word in side) for side in (numerator, denominator)]
    if any(abs(box.x - bar.x) > 0.3 * size for box in boxes) or abs(union(boxes).width - bar.width) > 0.7 * size:
        return None
    on_axis = [
        word for word in near if word not in parts and abs(word.baseline - 0.27 * word.size - bar.y) < 0.15 * size
    ]
    if not on_axis and not any(map(is_variable, parts)):
        return None
    size = max(word.size for word in (on_axis or parts))
    latex = rf"\frac{{{to_latex(numerator)}}}{{{to_latex(denominator)}}}"
    word = _stacked(parts, latex, bar.y + 0.27 * size, size)
    word.box = union([word.box, bar])
    return parts, word


def _nearest_row(words: list[Word], anchor: Rect) -> list[Word]:
    """The word that is nearest above or below the anchor, with those on its line and their scripts."""
    nearest = max(words, key=lambda word: word.box.y_overlap(anchor), default=None)
    if not nearest or nearest.box.y_overlap(anchor) < -0.75 * max(nearest.size, EM):
        return []
    row = [nearest]
    for _ in range(2):
        extent = union(word.box for word in row)
        row = [word for word in words if word.box.y_overlap(extent) > 0 or word is nearest]
    return row


def _with_limits(operator: Word, words: list[Word]) -> tuple[list[Word], Word] | None:
    box = operator.box
    small = [word for word in words if word.size < 0.88 * operator.size and word.box.touches(box, 6 * operator.size)]
    limits = []
    for side in ([w for w in small if w.box.y > box.bottom], [w for w in small if w.box.y < box.top]):
        seeds = _nearest_row([word for word in side if word.box.x_overlap(box) > -0.3 * operator.size], box)
        while seeds and (
            more := [
                word
                for word in side
                if word not in seeds
                and word.box.x_overlap(union(seed.box for seed in seeds)) > -0.25 * word.size
                and word.box.y_overlap(union(seed.box for seed in seeds)) > 0
            ]
        ):
            seeds += more
        limits.append(seeds)
    below, above = limits
    is_large = box.height > 1.3 * operator.size
    if not (below or above or is_large):
        return None
    latex = to_latex([operator]) + "".join(
        f"{sign}{{{to_latex(side)}}}" for sign, side in (("_", below), ("^", above)) if side
    )
    parts = [operator, *below, *above]
    size = min(operator.size, 1.45 * max((word.size for word in below + above), default=operator.size))
    baseline = operator.baseline if operator.text.isalpha() else box.y + size / 4
    return parts, _stacked(parts, f"{latex} ", baseline, size)
