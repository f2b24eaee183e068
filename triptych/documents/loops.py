"""Telling a model that repeats itself from a page that does."""

import re
from collections.abc import Callable

from triptych.text.dialect import Dialect

# More equal rows than a page has room for, and more equal tokens than a line of leader dots.
_MOST_ROWS, _MOST_TOKENS = 120, 384
_LONGEST_PERIOD = 1024


def loop_start(tokens: list[int], decode: Callable[[list[int]], str], dialect: Dialect) -> int | None:
    """If the output ends in a loop, how many of its tokens to keep: those up to the end of the first round."""
    text = "".join(map(chr, tokens))
    # A short probe finds a short period first, which may lie inside a longer one.
    for probe in (16, 128, 512):
        earlier = text.rfind(text[-probe:], max(len(text) - probe - _LONGEST_PERIOD, 0), len(text) - 1)
        if earlier < 0:
            return None
        period = len(text) - probe - earlier
        start = earlier
        while start and text[start - 1] == text[start - 1 + period]:
            start -= 1
        rounds, unit = (len(text) - start) // period, decode(tokens[-2 * period :])
        if re.search(dialect.box, unit):
            looping = rounds >= 3  # No two blocks of a real page have the same box.
        elif rows := len(re.findall(dialect.row_end, unit)):
            looping = rounds * rows > 2 * _MOST_ROWS
        else:
            looping = rounds >= 6 and len(text) - start >= _MOST_TOKENS
        if looping:
            return start + period
    return None
