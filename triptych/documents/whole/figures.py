"""Names a page's pictures as the page's entry does, so that the whole document can link to them."""

from dataclasses import replace
from typing import Any

from triptych.documents.layout import pixel_box
from triptych.text.page import Block, Page

_CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")


def with_image_ids(page: Page, images: list[dict[str, Any]]) -> Page:
    """Each picture's `mark` becomes its id among the entry's `images`. It is empty for one that was left out."""
    waiting = list(images)

    def named(block: Block) -> Block:
        assert page.page_info
        is_next = waiting and tuple(waiting[0][corner] for corner in _CORNERS) == pixel_box(block.box, page.page_info)
        return replace(block, mark=waiting.pop(0)["id"] if is_next else "")

    return replace(page, blocks=tuple(named(block) if block.label == "picture" else block for block in page.blocks))
