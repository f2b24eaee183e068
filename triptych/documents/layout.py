"""From what a model read on a page to the finished page."""

import io
import re
from collections.abc import Callable
from dataclasses import replace

from PIL import Image

from triptych.documents.dialect import Dialect
from triptych.documents.markdown import escape
from triptych.documents.page import Block, Page, Status
from triptych.types import Box, PageFacts, Reading


def lay_out(
    index: int, facts: PageFacts, reading: Reading, dialect: Dialect, picture: Callable[[], Image.Image] | None
) -> Page:
    """With `picture`, which gives the page as it is displayed, pictures are cut out of it."""
    blocks = [replace(block, box=_turned_back(block.box, facts.turn)) for block in dialect.read(reading.text)]
    blocks = _with_fields(blocks, facts)
    if picture and any(block.label == "picture" for block in blocks):
        page = picture()
        blocks = [
            replace(b, image=as_jpeg(page.crop(pixel_box(b.box, facts)))) if b.label == "picture" else b for b in blocks
        ]
    status: Status = reading.end if reading.end != "ok" else "missing_fonts" if facts.missing_fonts else "ok"
    return Page(index, status, replace(facts, text=""), tuple(blocks), reading.tokens, reading.retries)


def pixel_box(box: Box, facts: PageFacts) -> tuple[int, int, int, int]:
    """At least one pixel, inside the page."""
    left, top = min(round(box[0] * facts.width), facts.width - 1), min(round(box[1] * facts.height), facts.height - 1)
    return left, top, max(round(box[2] * facts.width), left + 1), max(round(box[3] * facts.height), top + 1)


def _turned_back(box: Box, turn: int) -> Box:
    left, top, right, bottom = box
    for _ in range(turn):
        left, top, right, bottom = 1 - bottom, left, 1 - top, right
    return left, top, right, bottom


def _with_fields(blocks: list[Block], facts: PageFacts) -> list[Block]:
    """A model may pass over what was entered in a form. That comes after the last block that begins above its end."""
    read = [block for block in blocks if block.label not in ("header", "footer")]
    for value, box in facts.fields:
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
