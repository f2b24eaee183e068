"""Joins words into lines. A line ends at a wide gap or a vertical rule, so it stays inside a column or a cell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from triptych.documents.layer.characters import RIGHT_TO_LEFT, UNSPACED
from triptych.documents.layer.geometry import EM, Rect, union
from triptych.documents.layer.words import SPACE, Word

BULLET = re.compile("[•◦▪▫■□●○‣∙·⁃▸►▶➢➤✓✔◆◇★*∗–—-]")  # noqa: RUF001
LEADER = re.compile(r" ?(?:[.·…] ?){6,}")
NUMBERING = re.compile(r"\(?(\d{1,3}|[a-zA-Z]|[ivx]{2,5}|[IVX]{2,5})[.)]|\[\d{1,3}\]")
NUMBER = re.compile(r"[^\w\s]{0,3}\s?(?:[A-Z]{3}\s?)?[-−+(]?\d[\d\s.,'’:/½¼¾⅓-⅞-]*\s?[^\W\d]{0,3}[^\w\s]{0,3}")  # noqa: RUF001

# In font sizes. A line goes on over the first gap, and over the second if the PDF draws the two words in a row.
_GAP = 0.62
_GAP_IN_ORDER = 0.93


class Line:
    """Its words are in order from left to right. Its size and baseline are those of its main text, not of a script."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.words = sorted(words, key=lambda word: word.box.left)
        largest = max(word.size for word in self.words)
        candidates = [word for word in self.words if word.size > 0.88 * largest and len(word.text) > 1] or self.words
        main = max(candidates, key=lambda word: (len(word.text) > 1, round(word.size), word.box.width))
        self.size = main.size
        self.baseline = main.baseline
        self.order = min(word.order for word in self.words)
        self.ink = union(word.box for word in self.words)
        self.box = Rect(
            self.ink.left, self.baseline - 0.72 * self.size, self.ink.right, self.baseline + 0.2 * self.size
        )

    @cached_property
    def tokens(self) -> list[list[Word]]:
        """The words, grouped where no space parts them."""
        tokens = [[self.words[0]]]
        right = self.words[0].box.right
        for word in self.words[1:]:
            gap = (word.box.left - right) / self.size
            if gap > SPACE or (word.has_leading_space and gap > -0.2):
                tokens.append([])
            tokens[-1].append(word)
            right = max(right, word.box.right)
        return tokens

    @cached_property
    def text(self) -> str:
        """From left to right, and with no markup. It serves to classify the line, and is not for output."""
        return " ".join("".join(word.text for word in token) for token in self.tokens)

    @cached_property
    def is_bold(self) -> bool:
        return self._share([word for word in self.words if word.font.bold]) > 0.9

    @cached_property
    def is_monospace(self) -> bool:
        return self._share([word for word in self.words if word.font.monospace]) > 0.9 and self.text.isascii()

    @cached_property
    def is_right_to_left(self) -> bool:
        return len(RIGHT_TO_LEFT.findall(self.text)) > 0.4 * sum(map(str.isalpha, self.text))

    @cached_property
    def is_number(self) -> bool:
        return bool(NUMBER.fullmatch(self.text))

    @cached_property
    def is_marker(self) -> bool:
        return bool(BULLET.fullmatch(self.text) or NUMBERING.fullmatch(self.text))

    @cached_property
    def is_long(self) -> bool:
        """It has enough words to be a line of a paragraph."""
        words = len(re.findall(r"[^\W\d]{2,}", self.text)) + len(UNSPACED.findall(self.text)) / 2
        return words >= 3 and self.box.width > 8 * self.size

    def is_script(self, word: Word) -> bool:
        return word.size < 0.9 * self.size and abs(word.baseline - self.baseline) > 0.08 * self.size

    def _share(self, words: list[Word]) -> float:
        return len(words) and sum(len(word.text) for word in words) / sum(len(word.text) for word in self.words)


def build_lines(words: Sequence[Word], vertical_rules: Sequence[Rect] = ()) -> list[Line]:
    # Each group is a growing line. It is filed under its main word's baseline, and words are added from the left.
    by_height: defaultdict[int, list[_Group]] = defaultdict(list)
    groups = []
    for word in sorted(words, key=lambda word: word.box.left):
        row = int(word.baseline // EM)
        reach = int(word.size // (2 * EM)) + 1
        nearby = [group for near in range(row - reach, row + reach + 1) for group in by_height[near]]
        fitting = [group for group in nearby if group.takes(word) and not _is_ruled_off(group, word, vertical_rules)]
        if fitting:
            min(fitting, key=lambda group: abs(group.main.baseline - word.baseline)).add(word)
        else:
            groups.append(_Group(word))
            by_height[row].append(groups[-1])
    return _with_drop_caps([Line(group.words) for group in groups])


def rows_of(lines: Iterable[Line]) -> list[list[Line]]:
    """Groups lines that stand side by side. Rows run from the top, and their lines from the left."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.baseline):
        if rows and line.baseline - rows[-1][0].baseline < 0.38 * max(line.size, rows[-1][0].size):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box.left) for row in rows]


def joined(lines: Sequence[Line]) -> Line:
    return lines[0] if len(lines) == 1 else Line(word for line in lines for word in line.words)


class _Group:
    def __init__(self, word: Word) -> None:
        self.words = [word]
        self.main = word
        self.right = word.box.right

    def takes(self, word: Word) -> bool:
        main = self.main
        larger = word.size if word.size > main.size else main.size
        if abs(word.baseline - main.baseline) > larger:
            return False
        gap = (word.box.left - self.right) / larger
        if gap > _GAP_IN_ORDER:
            return False
        smaller = min(word.size, main.size)
        top = max(word.baseline - 0.75 * word.size, main.baseline - 0.75 * main.size)
        bottom = min(word.baseline + 0.2 * word.size, main.baseline + 0.2 * main.size)
        is_similar = smaller > 0.9 * larger
        if bottom - top < (0.5 if is_similar else 0.25) * smaller or larger > 2.3 * smaller:
            return False
        last = self.words[-1]
        # Words of one size that lie on each other belong to different lines.
        if is_similar and gap < -1 and last.size > 0.9 * larger:
            return False
        if not (word.upright and last.upright):
            return False
        if gap > 0.5 and last.text[-1].isdigit() and word.text[0].isdigit():
            return False
        return gap < _GAP or abs(word.order - last.order) == 1

    def add(self, word: Word) -> None:
        self.words.append(word)
        self.right = max(self.right, word.box.right)
        if word.size > 0.9 * self.main.size:
            self.main = word


def _is_ruled_off(group: _Group, word: Word, rules: Sequence[Rect]) -> bool:
    left = group.right - 0.5
    right = word.box.left + 0.5
    return any(left <= rule.left <= right and rule.top < word.box.y < rule.bottom for rule in rules)


def _with_drop_caps(lines: list[Line]) -> list[Line]:
    """Moves a large initial to the start of the first line beside it."""
    for cap in [line for line in lines if len(line.text) == 1 and line.text.isupper() and line.size > 2 * EM]:
        beside = [
            line
            for line in lines
            if abs(line.box.left - cap.box.right) < EM and line.box.y_overlap(cap.ink) > 0 and line.size < cap.size / 2
        ]
        if len(beside) > 1:
            first = min(beside, key=lambda line: line.baseline)
            first.words[0].text = cap.text + first.words[0].text
            first.words[0].box = first.words[0].box._replace(left=cap.box.left)
            lines = [Line(line.words) if line is first else line for line in lines if line is not cap]
    return lines
