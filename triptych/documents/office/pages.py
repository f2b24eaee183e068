"""Gives a file's blocks their boxes. A slide has its own, and flowing text is stacked from top to bottom."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from triptych.text.page import Block, Label, Page
from triptych.types import Box, PageInfo

_DPI = 96
# Office measures a slide in English Metric Units.
_UNITS_PER_PIXEL = 914_400 // _DPI
# Flowing text has the width of a Letter page. These are in pixels.
_WIDTH = 816
_LINE_HEIGHT = 20
_CHARACTERS_PER_LINE = 100
_WHOLE_PAGE = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Part:
    """A block that has no box yet. `place` is its left, top, right and bottom in the file's own units."""

    block: Block
    place: tuple[float, float, float, float] | None = None
    links: tuple[str, ...] = ()
    image_height: int = 0

    @classmethod
    def of(cls, label: Label, text: str = "", **fields: Any) -> "Part":
        return cls(Block(label, _WHOLE_PAGE, text, source="text_layer", **fields))


def flowing_page(index: int, parts: Sequence[Part]) -> Page:
    """The page is as long as its blocks need. Their boxes tell their order and rough size, and nothing of a layout."""
    heights = [_height(part) for part in parts]
    total = max(sum(heights), _LINE_HEIGHT)
    boxes = []
    top = 0
    for height in heights:
        boxes.append((0.0, top / total, 1.0, (top + height) / total))
        top += height
    return _page(index, parts, boxes, PageInfo(_WIDTH, total, _DPI))


def slide_page(index: int, parts: Sequence[Part], size: Any) -> Page:
    """A block has the box of its shape. The speaker's notes have the whole slide's."""
    boxes = []
    for part in parts:
        if part.place and any(part.place):
            left, right = (min(max(x / size.width, 0.0), 1.0) for x in part.place[0::2])
            top, bottom = (min(max(y / size.height, 0.0), 1.0) for y in part.place[1::2])
            boxes.append((left, top, right, bottom))
        else:
            boxes.append(_WHOLE_PAGE)
    width, height = (max(round(side / _UNITS_PER_PIXEL), 1) for side in (size.width, size.height))
    return _page(index, parts, boxes, PageInfo(width, height, _DPI))


def _height(part: Part) -> int:
    block = part.block
    if block.cells:
        return _LINE_HEIGHT * (block.cells[-1].row + 1)
    lines = sum(len(line) // _CHARACTERS_PER_LINE + 1 for line in block.text.split("\n"))
    return min(part.image_height, _WIDTH) or _LINE_HEIGHT * lines


def _page(index: int, parts: Sequence[Part], boxes: Sequence[Box], page_info: PageInfo) -> Page:
    """A picture without an image is left out, since nothing could be saved for it. Its box is among the unread."""
    blocks = []
    unread = []
    for part, box in zip(parts, boxes, strict=True):
        if part.block.label == "picture" and not part.block.image:
            unread.append(box)
        else:
            blocks.append(replace(part.block, box=box))
    links = dict.fromkeys(link for part in parts for link in part.links)
    page_info = replace(page_info, blank=not parts)
    page = Page(index, "ok" if parts else "blank", page_info, tuple(blocks), is_whole=True)
    return replace(page, unread=tuple(unread), links=tuple(links))
