"""Writes a parsed page as Markdown and blocks, in the shape of an entry of `pages` in Mistral's OCR API."""

import base64
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from triptych.documents.confidence import Granularity, block_scores, page_scores, word_scores
from triptych.documents.layout import pixel_box
from triptych.text import markdown
from triptych.text.page import Block, Page

# Mistral's type for each of our labels, where the two differ.
_MISTRAL_TYPES = {
    "heading": "title", "list_item": "list", "footnote": "text", "form_value": "text", "reference": "references",
    "formula": "equation", "picture": "image",
}  # fmt: skip
_CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")


@dataclass(frozen=True)
class WriterOptions:
    """Each has the meaning of the parameter of /v1/ocr with the same name."""

    include_image_base64: bool = True
    image_limit: int | None = None
    image_min_size: int = 0
    table_format: Literal["markdown", "html"] | None = None
    extract_header: bool = False
    extract_footer: bool = False
    include_blocks: bool = True
    include_page_image: bool = False
    confidence_scores_granularity: Granularity | None = None


@dataclass(frozen=True)
class _WrittenBlock:
    """A `link` stands for the content in the page's Markdown. `ids` are further keys of the block's entry."""

    content: str
    link: str = ""
    ids: dict[str, str] = field(default_factory=dict)


class PageWriter:
    """Writes the pages of one document, across which `image_limit` counts."""

    def __init__(self, options: WriterOptions, images_so_far: int = 0) -> None:
        self._options = options
        self._images_left = math.inf if options.image_limit is None else options.image_limit - images_so_far

    def write(self, page: Page) -> dict[str, Any]:
        options = self._options
        granularity = options.confidence_scores_granularity
        page_info = page.page_info
        entry: dict[str, Any] = {"index": page.index, "markdown": "", "images": [], "tables": [], "dimensions": None}
        parts: list[tuple[Block, str]] = []
        blocks: list[dict[str, Any]] = []
        unread: list[dict[str, int]] = []
        if page_info:
            entry["dimensions"] = {"dpi": page_info.dpi, "height": page_info.height, "width": page_info.width}
            unread = [dict(zip(_CORNERS, pixel_box(box, page_info), strict=True)) for box in page.unread]
            for block in page.blocks:
                box = dict(zip(_CORNERS, pixel_box(block.box, page_info), strict=True))
                written = self._write_block(block, box, entry)
                if written.content:
                    parts.append((block, written.link or written.content))
                    labels = {"type": _MISTRAL_TYPES.get(block.label, block.label), "label": block.label}
                    blocks.append({**labels, **box, "content": written.content, "source": block.source, **written.ids})
                    if granularity == "block":
                        blocks[-1]["confidence_scores"] = block_scores(block)
        entry["markdown"] = markdown.join(parts)
        entry["header"] = _text_with_label(parts, "header") if options.extract_header else None
        entry["footer"] = _text_with_label(parts, "footer") if options.extract_footer else None
        if granularity:
            entry["confidence_scores"] = page_scores(parts, entry["markdown"], granularity)
        if options.include_page_image:
            entry["page_image_base64"] = _data_url(page.image)
        return entry | {
            "blocks": blocks if options.include_blocks else None,
            "hyperlinks": list(page.links),
            "status": page.status,
            "unread": unread,
            "error": page.error,
            "rotation": -90 * page_info.rotation % 360 if page_info else 0,
            "retries": page.retries,
            "tokens": page.tokens,
        }

    def _write_block(self, block: Block, box: dict[str, int], entry: dict[str, Any]) -> _WrittenBlock:
        """A picture or a table may also be added to the page's `entry`. A block that is left out has no content."""
        options = self._options
        if block.label == "picture":
            left, top, right, bottom = box.values()
            if not self._images_left or min(right - left, bottom - top) < options.image_min_size:
                return _WrittenBlock("")
            self._images_left -= 1
            name = f"img-{entry['index']}-{len(entry['images'])}.jpeg"
            image = _data_url(block.image) if options.include_image_base64 else None
            entry["images"].append({"id": name, **box, "image_base64": image})
            return _WrittenBlock(f"![{name}]({name})", ids={"image_id": name})
        if block.label == "table" and options.table_format:
            is_html = options.table_format == "html"
            name = f"tbl-{entry['index']}-{len(entry['tables'])}.{'html' if is_html else 'md'}"
            content = markdown.html_table(block.cells) if is_html else markdown.pipe_table(block.cells)
            entry["tables"].append({"id": name, "content": content, "format": options.table_format})
            if options.confidence_scores_granularity == "word":
                entry["tables"][-1]["word_confidence_scores"] = word_scores(block, content) or None
            return _WrittenBlock(content, f"[{name}]({name})", {"table_id": name})
        return _WrittenBlock(markdown.block_markdown(block))


def _text_with_label(parts: list[tuple[Block, str]], label: str) -> str | None:
    return "\n".join(text for block, text in parts if block.label == label) or None


def _data_url(jpeg: bytes | None) -> str | None:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" if jpeg else None
