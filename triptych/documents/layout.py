"""Turns a parser's output for a page into the page's blocks, in the coordinates of the page as it is displayed."""

import io
import re
from collections.abc import Callable
from dataclasses import replace

from PIL import Image

from triptych.text.dialect import Dialect
from triptych.text.markdown import escape
from triptych.text.page import Block, Page, Status
from triptych.types import Box, PageInfo, ParserOutput


def lay_out(
    index: int, page_info: PageInfo, output: ParserOutput, dialect: Dialect, render: Callable[[], Image.Image] | None
) -> Page:
    """`render` returns the page as it is displayed. If it is given, each picture is cropped from that."""
    blocks = [replace(block, box=_unrotate(block.box, page_info.rotation)) for block in dialect.read(output.text)]
    _insert_form_values(blocks, page_info)
    if render and any(block.label == "picture" for block in blocks):
        image = render()
        for position, block in enumerate(blocks):
            if block.label == "picture":
                blocks[position] = replace(block, image=as_jpeg(image.crop(pixel_box(block.box, page_info))))
    status: Status = output.end
    if status == "ok" and page_info.missing_fonts:
        status = "missing_fonts"
    return Page(index, status, replace(page_info, text=""), tuple(blocks), output.tokens, output.retries)


def pixel_box(box: Box, page_info: PageInfo) -> tuple[int, int, int, int]:
    """The box in pixels. It begins inside the page, and is at least one pixel wide and high."""
    left = min(round(box[0] * page_info.width), page_info.width - 1)
    top = min(round(box[1] * page_info.height), page_info.height - 1)
    right = max(round(box[2] * page_info.width), left + 1)
    bottom = max(round(box[3] * page_info.height), top + 1)
    return left, top, right, bottom


def _unrotate(box: Box, rotation: int) -> Box:
    """Undoes `rotation` quarter turns anticlockwise."""
    left, top, right, bottom = box
    for _ in range(rotation):
        left, top, right, bottom = 1 - bottom, left, 1 - top, right
    return left, top, right, bottom


def _insert_form_values(blocks: list[Block], page_info: PageInfo) -> None:
    """Adds each form value that the model skipped, after the last block that begins above the field's bottom edge."""
    body = [block for block in blocks if block.label not in ("header", "footer")]
    for value, box in page_info.fields:
        nearby_text = " ".join(_all_text(block) for block in body if _overlap(block.box, box))
        text = escape(" ".join(value.split()))
        if not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", " ".join(nearby_text.split())):
            position = max((i + 1 for i, block in enumerate(blocks) if block.box[1] < box[3]), default=0)
            blocks.insert(position, Block("form_value", box, text))


def _all_text(block: Block) -> str:
    return " ".join([block.text, *(escape(cell.text) for cell in block.cells)])


def _overlap(one: Box, other: Box) -> bool:
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
