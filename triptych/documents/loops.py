"""Tells a model that is stuck in a loop from a page whose content really repeats."""

import re
from collections.abc import Callable

from triptych.text.dialect import Dialect

# No real page has more identical table rows than this.
_MAX_EQUAL_ROWS = 120
# A line of leader dots repeats for fewer tokens than this.
_MAX_REPEATED_TOKENS = 384
_MAX_PERIOD_TOKENS = 1024


def loop_start(tokens: list[int], decode: Callable[[list[int]], str], dialect: Dialect) -> int | None:
    """If the output ends in a loop, returns how many tokens to keep, which is up to the end of the first repeat."""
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
