"""A document parser's output format, and the settings that the model is run with."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych.text.page import Block

# Pages are rendered at this resolution where no parser sets one.
DEFAULT_DPI = 144


@dataclass(frozen=True)
class Dialect:
    # Turns the model's output, whole or cut off, into blocks.
    read: Callable[[str], list[Block]]
    # Regular expressions on that output. `box` matches a coordinate, and `row_end` the end of a table's row.
    box: str
    row_end: str
    # This matches at the output's end if the page's words come next, with or without the last tag's closing bracket.
    opens: str
    dpi: int
    max_tokens: int
    repetition_penalty: float = 1.0
