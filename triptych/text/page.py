"""A parsed page. Every parser yields this, and one writer makes its Markdown."""

from dataclasses import dataclass
from typing import Literal

from triptych.types import Box, PageInfo

Label = Literal[
    "text", "title", "heading", "list_item", "caption", "footnote", "reference", "code", "formula", "table", "picture",
    "header", "footer", "form_value",
]  # fmt: skip
Status = Literal["ok", "blank", "truncated", "repeated", "missing_fonts", "failed"]


@dataclass(frozen=True)
class Cell:
    """`text` is plain, apart from LaTeX between dollar signs."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class Block:
    """`text` is inline Markdown; for a formula it is LaTeX, and for code it is plain.

    `mark` is a list item's marker, a heading's hashes, or the language of code. `image` is a picture as a JPEG.
    """

    label: Label
    box: Box
    text: str = ""
    mark: str = ""
    cells: tuple[Cell, ...] = ()
    image: bytes | None = None


@dataclass(frozen=True)
class Page:
    """Boxes are on the page as it is displayed, even if the model read it rotated. A failed page has no `page_info`."""

    index: int
    status: Status
    page_info: PageInfo | None = None
    blocks: tuple[Block, ...] = ()
    tokens: int = 0
    retries: int = 0
    error: str | None = None
    image: bytes | None = None  # the whole page, as a JPEG
