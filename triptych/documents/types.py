"""The values that pass between the steps of parsing a page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from triptych.text.page import Block, Bookmark
from triptych.types import Crop, PageInfo

# `auto` takes what it can from a PDF's text layer, `model` reads only the page's image, and `text` uses no model.
Mode = Literal["auto", "model", "text"]
ParserFinishReason = Literal["ok", "truncated", "repeated"]


@dataclass(frozen=True)
class PageOptions:
    """`with_images` crops the page's pictures, and `with_page` adds an image of the whole page.

    With `ignore_eos`, each page runs to `max_tokens`, whatever the model writes.
    """

    max_tokens: int | None = None
    ignore_eos: bool = False
    with_images: bool = False
    adapter: str | None = None
    background: bool = False
    with_page: bool = False
    mode: Mode = "auto"
    with_confidence: bool = False


@dataclass(frozen=True)
class PagePlan:
    """What the text layer gives of a page, and what is left for the model.

    `crops` has, by a block's index, what the model should read for that block. It reads a scan whole. In `model` mode
    every page counts as one, and has no `page_info` until it is rendered. Where the layout model has made one block of
    several, `fallbacks` has those, which come back if the model's reading is not taken.
    """

    page_info: PageInfo | None = None
    blocks: tuple[Block, ...] = ()
    crops: Mapping[int, Crop] = field(default_factory=dict)
    is_scan: bool = False
    links: tuple[str, ...] = ()
    fallbacks: Mapping[int, tuple[Block, ...]] = field(default_factory=dict)
    bookmarks: tuple[Bookmark, ...] = ()


@dataclass(frozen=True)
class ParserOutput:
    """What a document parser wrote for a page or a crop.

    `scores` has the text and the log probability of each token outside tags, and `confidence` is their mean
    probability. They are computed only if they are asked for, for a crop, or for a page of doubtful rotation.
    """

    text: str
    end: ParserFinishReason
    tokens: int
    retries: int = 0
    confidence: float = 0.0
    scores: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Reading:
    """A page or a crop as it was rendered, and what the model wrote. That is None if it is blank, or has parts."""

    page_info: PageInfo
    output: ParserOutput | None = None
    # A `ChatDialect` has read its output already. The boxes are on the image that the model saw.
    blocks: tuple[Block, ...] = ()
