"""How far a parser's words agree with a page's text layer. Order does not count, and neither do formulas."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from triptych.text.markdown import MATH
from triptych.text.page import UNKNOWN, Block, Page

# Scripts that have no spaces between words: Thai, Lao, Japanese and Chinese. Each of their characters is a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_NOT_WORDS = re.compile(rf"{MATH}|</?(?:su[pb]|u|br)>|(?<=\])\([^()\s]*\)|&\w+;")


@dataclass(frozen=True)
class Agreement:
    """`missed` are the layer's words that the parser lacks, and `added` are its words that the layer lacks."""

    shared: int
    missed: Counter[str]
    added: Counter[str]
    # Those of `added` that are nowhere on the page. The rest are only repeated too often.
    unknown: set[str]


def agreement(parsed: Page, layer: Page) -> Agreement | None:
    """It is None for a page that has no sound text layer. A parser may keep or leave out headers and footers."""
    body = _words(block for block in layer.blocks if block.label not in ("header", "footer"))
    if not body or _is_mostly_unread(layer):
        return None
    theirs = _words(parsed.blocks)
    # The layer's formulas are not compared, but a parser may write their letters as text.
    allowed = _words(layer.blocks, with_formulas=True)
    # Nor is a word missed that the parser has put in a formula.
    written = _words(parsed.blocks, with_formulas=True)
    # The words that the parser has nowhere come first, since they show best what it left out.
    missed = Counter(dict(sorted((body - written).items(), key=lambda pair: pair[0] in written)))
    return Agreement((body - missed).total(), missed, theirs - allowed, theirs.keys() - allowed.keys())


def score(agreements: Iterable[Agreement]) -> float | None:
    """The F1 score of all their words together."""
    shared = different = 0
    for each in agreements:
        shared += each.shared
        different += each.missed.total() + each.added.total()
    return 2 * shared / (2 * shared + different) if shared or different else None


def normal_form(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _words(blocks: Iterable[Block], with_formulas: bool = False) -> Counter[str]:
    words: Counter[str] = Counter()
    for block in blocks:
        if block.label == "formula" and not with_formulas:
            continue
        # A list's numbers are the page's text, wherever a reader puts them.
        text = f"{block.mark} {block.all_text}" if block.label == "list_item" else block.all_text
        if not with_formulas:
            text = _NOT_WORDS.sub(" ", text)
        words.update(normal_form(word) for word in WORD.findall(text))
    return words


def _is_mostly_unread(layer: Page) -> bool:
    """A scan may have a few words of text, such as a stamp."""
    unread = sum((right - left) * (bottom - top) for left, top, right, bottom in layer.unread)
    text = "".join(block.all_text for block in layer.blocks)
    return unread > 0.5 or text.count(UNKNOWN) > 0.1 * len(text)
