"""What it takes to run a model as a page parser, and to read what it writes."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych.text.page import Block


@dataclass(frozen=True)
class Dialect:
    """`read` turns the model's output, whole or cut off, into blocks.

    The patterns match in that output: `box` a coordinate, and `row_end` the end of a table's row. `opens` matches at
    its end when the page's words come next, with or without the last tag's closing bracket.
    """

    read: Callable[[str], list[Block]]
    box: str
    row_end: str
    opens: str
    dpi: int
    max_tokens: int
    repetition_penalty: float = 1.0
