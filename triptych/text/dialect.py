"""A document parser's output format, and the settings that the model is run with."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych.text.page import Block

# Pages are rendered at this resolution where no parser sets one.
DEFAULT_DPI = 144


@dataclass(frozen=True, kw_only=True)
class BaseDialect:
    # Regular expressions on the model's output. `box` matches coordinates, and `row_end` the end of a table's row.
    box: str
    row_end: str
    dpi: int


@dataclass(frozen=True)
class Dialect(BaseDialect):
    """The dialect of a parser whose family builds its prompt. Those that are asked by chat have a `ChatDialect`."""

    # Turns the model's output, whole or cut off, into blocks.
    read: Callable[[str], list[Block]]
    # This matches at the output's end if the page's words come next, with or without the last tag's closing bracket.
    opens: str
    max_tokens: int
    repetition_penalty: float = 1.0
