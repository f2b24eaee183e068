"""A parsed page. Every parser yields this, and one writer makes its Markdown."""

from dataclasses import dataclass
from typing import Literal

from triptych.types import Box, PageInfo

# It stands for a glyph whose character is unknown, or is not what the page shows.
UNKNOWN = "\ufffd"

Label = Literal[
    "text", "title", "heading", "list_item", "caption", "footnote", "reference", "code", "formula", "table", "picture",
    "header", "footer", "form_value",
]  # fmt: skip
Status = Literal["ok", "blank", "truncated", "repeated", "missing_fonts", "incomplete", "failed"]
Source = Literal["text_layer", "model"]


@dataclass(frozen=True)
class Cell:
    """`text` is plain, apart from LaTeX between dollar signs."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class HeadingFont:
    """`size` is in a PDF's units. With `is_tagged`, the PDF's tags gave the heading its level."""

    size: float
    is_bold: bool = False
    is_italic: bool = False
    is_tagged: bool = False


@dataclass(frozen=True)
class Bookmark:
    """`level` counts from 1."""

    title: str
    level: int


@dataclass(frozen=True)
class Block:
    """`text` is inline Markdown; for a formula it is LaTeX, and for code it is plain.

    `mark` is a list item's marker, a heading's hashes, a formula's number, or the language of code. `image` is a
    picture as a JPEG.
    """

    label: Label
    box: Box
    text: str = ""
    mark: str = ""
    cells: tuple[Cell, ...] = ()
    image: bytes | None = None
    source: Source = "model"
    # The number of lists around a list item's own.
    depth: int = 0
    # The number of block quotations around it.
    quote_depth: int = 0
    # It goes on with the sentence of the block before, which ended its column.
    continues: bool = False
    # Each word that the model read, with the log probabilities of its tokens, if those were asked for.
    scores: tuple[tuple[str, tuple[float, ...]], ...] = ()
    # Only a text layer gives these: a heading's font, and whether a table's first row is bolder than its body.
    font: HeadingFont | None = None
    has_bold_header: bool = False
    # The left and right edge of each of a table's columns.
    column_spans: tuple[tuple[float, float], ...] = ()
    # For a few lines that each have wide gaps, as a table's rows do: each phrase, with its left and right edge.
    phrases: tuple[tuple[tuple[str, float, float], ...], ...] = ()

    @property
    def all_text(self) -> str:
        return " ".join([self.text, *(cell.text for cell in self.cells)]).strip()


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
    unread: tuple[Box, ...] = ()  # where there seems to be text that no block has
    links: tuple[str, ...] = ()
    bookmarks: tuple[Bookmark, ...] = ()  # those that lead to this page
    is_whole: bool = False  # from an office or web file, which states its headings' levels and cuts no block
