"""Reads DocTags, the format that granite-docling writes, with docling-core."""

import re
from typing import Any

from PIL import Image

from triptych.models.idefics3.doctags_repair import BRACKET, GRID, repaired
from triptych.text.dialect import Dialect
from triptych.text.markdown import escape, list_item
from triptych.text.page import Block, Cell, Label

INSTRUCTION = "Convert this page to docling."
FORMULA_INSTRUCTION = "Convert formula to LaTeX."

_LABELS: dict[str, Label] = {
    "title": "title", "section_header": "heading", "list_item": "list_item", "caption": "caption",
    "footnote": "footnote", "page_header": "header", "page_footer": "footer",
}  # fmt: skip
_CHECKS = {"checkbox_selected": "[x] ", "checkbox_unselected": "[ ] "}


def read(output: str) -> list[Block]:
    from docling_core.types.doc import ContentLayer, DoclingDocument
    from docling_core.types.doc.document import DocTagsDocument

    # docling-core does not read this image, but without one it gives list items no box.
    pages = DocTagsDocument.from_doctags_and_image_pairs([repaired(output)], [Image.new("1", (GRID, GRID))])
    items = DoclingDocument.load_from_doctags(pages).iterate_items(included_content_layers=set(ContentLayer))
    blocks = (_block(item) for item, _ in items)
    return [block for block in blocks if block.text or block.cells or block.label == "picture"]


def _block(item: Any) -> Block:
    label = item.label.value
    corners = item.prov[0].bbox
    box = corners.l / GRID, corners.t / GRID, min(corners.r / GRID, 1), min(corners.b / GRID, 1)
    if label == "picture":
        return Block("picture", box)
    if label == "table":
        cells = (
            Cell(_plain(c.text), c.start_row_offset_idx, c.start_col_offset_idx, c.row_span, c.col_span)
            for c in item.data.table_cells
        )
        return Block("table", box, cells=tuple(cells))
    if label == "formula":
        return Block("formula", box, _plain(item.text))
    if label == "code":
        language = re.sub(r"[^\w+#-]|^unknown$", "", item.code_language.value.lower())
        return Block("code", box, _plain(item.text), language)
    heading_level = 0
    if label == "title":
        heading_level = 1
    elif label == "section_header":
        heading_level = min(item.level + 1, 6)
    text = _CHECKS.get(label, "") + escape(_plain(item.text))
    block = Block(_LABELS.get(label, "text"), box, text, "#" * heading_level)
    return list_item(block, item.marker or "-") if label == "list_item" else block


def _plain(text: str) -> str:
    return text.replace(BRACKET, "<").strip()


DOCTAGS = Dialect(
    read,
    box=r"<loc_\d+>",
    row_end="<nl>",
    opens=r"(?:(?:<loc_\d+>){3}<loc_\d+|<fcel|<[cr]hed|<srow)>?$",
    dpi=144,
    max_tokens=8192,
)
