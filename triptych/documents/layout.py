"""From what a model read on a page to the finished page."""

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
    index: int, page_info: PageInfo, output: ParserOutput, dialect: Dialect, picture: Callable[[], Image.Image] | None
) -> Page:
    """With `picture`, which gives the page as it is displayed, pictures are cut out of it."""
    blocks = [replace(block, box=_turned_back(block.box, page_info.rotation)) for block in dialect.read(output.text)]
    blocks = _with_fields(blocks, page_info)
    if picture and any(block.label == "picture" for block in blocks):
        page = picture()
        blocks = [
            replace(b, image=as_jpeg(page.crop(pixel_box(b.box, page_info)))) if b.label == "picture" else b
            for b in blocks
        ]
    status: Status = output.end if output.end != "ok" else "missing_fonts" if page_info.missing_fonts else "ok"
    return Page(index, status, replace(page_info, text=""), tuple(blocks), output.tokens, output.retries)


def pixel_box(box: Box, page_info: PageInfo) -> tuple[int, int, int, int]:
    """At least one pixel, inside the page."""
    left, top = (
        min(round(box[0] * page_info.width), page_info.width - 1),
        min(round(box[1] * page_info.height), page_info.height - 1),
    )
    return left, top, max(round(box[2] * page_info.width), left + 1), max(round(box[3] * page_info.height), top + 1)


def _turned_back(box: Box, rotation: int) -> Box:
    left, top, right, bottom = box
    for _ in range(rotation):
        left, top, right, bottom = 1 - bottom, left, 1 - top, right
    return left, top, right, bottom


def _with_fields(blocks: list[Block], page_info: PageInfo) -> list[Block]:
    """A model may pass over what was entered in a form. That comes after the last block that begins above its end."""
    read = [block for block in blocks if block.label not in ("header", "footer")]
    for value, box in page_info.fields:
        near = [block for block in read if _touch(block.box, box)]
        written = " ".join(" ".join([b.text, *(escape(cell.text) for cell in b.cells)]) for b in near)
        text = escape(" ".join(value.split()))
        if not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", " ".join(written.split())):
            place = max((i + 1 for i, block in enumerate(blocks) if block.box[1] < box[3]), default=0)
            blocks.insert(place, Block("form_value", box, text))
    return blocks


def _touch(one: Box, other: Box) -> bool:
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
