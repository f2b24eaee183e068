"""A parsed page as an entry of Mistral's `pages`."""

import base64
import math
from typing import Any

from deployments.api.ocr_schema import OcrRequest
from triptych.documents.layout import pixel_box
from triptych.text import markdown
from triptych.text.page import Block, Page

# Mistral's type for each of our labels, where the two differ.
_TYPES = {
    "heading": "title", "list_item": "list", "footnote": "text", "form_value": "text", "reference": "references",
    "formula": "equation", "picture": "image",
}  # fmt: skip
_CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")


class PageWriter:
    """For one request, whose `image_limit` counts across its pages."""

    def __init__(self, request: OcrRequest, images_so_far: int = 0) -> None:
        self._request = request
        self._images_left = math.inf if request.image_limit is None else request.image_limit - images_so_far

    def write(self, page: Page) -> dict[str, Any]:
        request, page_info = self._request, page.page_info
        out: dict[str, Any] = {"index": page.index, "markdown": "", "images": [], "tables": [], "dimensions": None}
        parts, blocks = [], list[dict[str, Any]]()
        if page_info:
            out["dimensions"] = {"dpi": page_info.dpi, "height": page_info.height, "width": page_info.width}
            for block in page.blocks:
                box = dict(zip(_CORNERS, pixel_box(block.box, page_info), strict=True))
                content, link, more = self._block(block, box, out)
                if content:
                    parts.append((block, link or content))
                    kind = _TYPES.get(block.label, block.label)
                    blocks.append({"type": kind, "label": block.label, **box, "content": content, **more})
        out["markdown"] = markdown.join(parts)
        for label, wanted in (("header", request.extract_header), ("footer", request.extract_footer)):
            out[label] = "\n".join(text for block, text in parts if wanted and block.label == label) or None
        if request.include_page_image:
            out["page_image_base64"] = _url(page.image)
        return out | {
            "blocks": blocks if request.include_blocks else None,
            "status": page.status,
            "error": page.error,
            "rotation": -90 * page_info.rotation % 360 if page_info else 0,
            "retries": page.retries,
            "tokens": page.tokens,
        }

    def _block(self, block: Block, box: dict[str, int], out: dict[str, Any]) -> tuple[str, str, dict[str, str]]:
        """Its content, a link that stands for it in the Markdown, and further keys. It may add to `out`."""
        request = self._request
        if block.label == "picture":
            left, top, right, bottom = box.values()
            if not self._images_left or min(right - left, bottom - top) < request.image_min_size:
                return "", "", {}
            self._images_left -= 1
            name = f"img-{out['index']}-{len(out['images'])}.jpeg"
            out["images"].append({"id": name, **box, "image_base64": _url(block.image)})
            return f"![{name}]({name})", "", {"image_id": name}
        if block.label == "table" and request.table_format:
            is_html = request.table_format == "html"
            name = f"tbl-{out['index']}-{len(out['tables'])}.{'html' if is_html else 'md'}"
            content = (markdown.html_table if is_html else markdown.pipe_table)(block.cells)
            out["tables"].append({"id": name, "content": content, "format": request.table_format})
            return content, f"[{name}]({name})", {"table_id": name}
        return markdown.block_markdown(block), "", {}


def _url(jpeg: bytes | None) -> str | None:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" if jpeg else None
