"""Tells a model that is stuck in a loop from a page whose content really repeats."""

import re
from bisect import bisect_left
from collections.abc import Callable

from triptych.text.dialect import BaseDialect

# No real page has more identical table rows than this.
_MAX_EQUAL_ROWS = 120
# A line of leader dots repeats for fewer tokens than this.
_MAX_REPEATED_TOKENS = 384
_MAX_PERIOD_TOKENS = 1024
# Nor does a real page count further than this, with nothing else changing from step to step.
_MAX_COUNT = 120
_MAX_NUMBERS_IN_A_STEP = 6
_COUNTING_TOKENS = 8192


def loop_start(tokens: list[int], decode: Callable[[list[int]], str], dialect: BaseDialect) -> int | None:
    """If the output ends in a loop, returns how many tokens to keep, which is up to the end of the first repeat."""
    return _repeating(tokens, decode, dialect) or _counting(tokens, decode, dialect)


def _repeating(tokens: list[int], decode: Callable[[list[int]], str], dialect: BaseDialect) -> int | None:
    # With one character for each token, `str.rfind` can search the tokens.
    text = "".join(map(chr, tokens))
    # Look for an earlier copy of the last few tokens. A short probe may find a short period inside a longer one.
    for probe in (16, 128, 512):
        earlier = text.rfind(text[-probe:], max(len(text) - probe - _MAX_PERIOD_TOKENS, 0), len(text) - 1)
        if earlier < 0:
            return None
        period = len(text) - probe - earlier
        start = earlier
        while start and text[start - 1] == text[start - 1 + period]:
            start -= 1
        repeats = (len(text) - start) // period
        # Two periods hold every tag of the loop whole, wherever a period begins.
        two_periods = decode(tokens[-2 * period :])
        if re.search(dialect.box, two_periods):
            looping = repeats >= 3  # No two blocks of a real page have the same box.
        elif rows := len(re.findall(dialect.row_end, two_periods)):
            looping = repeats * rows > 2 * _MAX_EQUAL_ROWS
        else:
            looping = repeats >= 6 and len(text) - start >= _MAX_REPEATED_TOKENS
        if looping:
            return start + period
    return None


def _counting(tokens: list[int], decode: Callable[[list[int]], str], dialect: BaseDialect) -> int | None:
    """Finds a loop that repeats but for numbers which rise or fall evenly, such as "1, 2, 3"."""
    if len(tokens) < 2 * _MAX_COUNT:
        return None
    first = max(len(tokens) - _COUNTING_TOKENS, 0)

    def numbers_in(end: int) -> list[tuple[str, str]]:
        """Each number, after the text that precedes it. Coordinates are left out."""
        return re.findall(r"(\D*)(\d{1,9})", re.sub(dialect.box, "", decode(tokens[first:end])))

    # The last number may be cut off.
    found = numbers_in(len(tokens))[:-1]
    for period in range(1, min(_MAX_NUMBERS_IN_A_STEP, len(found) // _MAX_COUNT) + 1):
        steps = [
            (text, before, int(number) - int(earlier))
            for (before, earlier), (text, number) in zip(found, found[period:], strict=False)
        ]
        start = len(steps) - period
        while start and steps[start - 1] == steps[start - 1 + period] and steps[start - 1][0] == steps[start - 1][1]:
            start -= 1
        if len(steps) - start >= _MAX_COUNT * period and any(step for _, _, step in steps[-period:]):
            return bisect_left(range(len(tokens)), start + period, first, key=lambda end: len(numbers_in(end)))
    return None
