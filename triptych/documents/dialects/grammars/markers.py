"""Markdown in which a marker with a label and a box begins each block, as DeepSeek-OCR and LightOnOCR-3 write it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE, read_box
from triptych.documents.dialects.grammars.labelled import read_labelled
from triptych.text.page import Block, Label
from triptych.types import Box

# A server that leaves special tokens out gives `label[[...]]` on a line of its own.
_DEEPSEEK_MARKER = re.compile(
    r"(?m)(?:<\|ref\|>|^)([\w -]{1,40})(?:<\|/ref\|><\|det\|>)?(\[\[[\d\s,.\[\]]*\]\])(?:<\|/det\|>|$)"
)
# A marker that is cut off, or a stray token of one.
_DEEPSEEK_LEFTOVERS = re.compile(
    r"(?:<\|ref\|>[\w -]{0,40}(?:<\|/ref\|>)?(?:<\|det\|>[\d\s,\[\]]*)?)?(?:<\|?/?[a-z]{0,3}\|?)?\Z|<\|/?(?:ref|det)\|>"
)
_DEEPSEEK_LABELS: dict[str, Label] = {
    "title": "title", "sub_title": "heading", "table": "table", "table_caption": "caption", "image_caption": "caption",
    "figure_caption": "caption", "figure_title": "caption", "table_footnote": "footnote", "image": "picture",
    "figure": "picture", "equation": "formula", "formula": "formula", "header": "header", "footer": "footer",
}  # fmt: skip

_LIGHTON_MARKER = re.compile(r"!\[([A-Za-z_]\w{0,40}\+?)\]\((\s*\d+(?:\s*,\s*\d+){3}\s*)\)")
_LIGHTON_LEFTOVERS = re.compile(r"\A\s*</think>|!\[\w*\+?(?:\](?:\([\d,\s]*)?)?\Z")
_LIGHTON_LABELS: dict[str, Label] = {
    "title": "title", "list": "list_item", "header": "header", "footer": "footer", "page_number": "footer",
    "footnote": "footnote", "caption": "caption", "formula": "formula", "code": "code", "table": "table",
    "image": "picture", "chart": "picture", "header_image": "picture", "footer_image": "picture",
}  # fmt: skip


def read_deepseek(output: str) -> list[Block]:
    blocks: list[Block] = []
    # The model may write a table's marker, then its caption's, and only then the caption and the table.
    table_box = None
    for name, box, content in _marked(output, _DEEPSEEK_MARKER, 999):
        label = _DEEPSEEK_LABELS.get(name, "text")
        content = re.sub(r"</?center>", "", _DEEPSEEK_LEFTOVERS.sub("", content))
        found = read_labelled(label, box, content)
        blocks += [replace(block, box=table_box) if table_box and block.cells else block for block in found]
        table_box = box if label == "table" and not found else None
    return blocks


def read_lighton(output: str) -> list[Block]:
    blocks: list[Block] = []
    for name, box, content in _marked(_LIGHTON_LEFTOVERS.sub("", output), _LIGHTON_MARKER, 1000):
        label = _LIGHTON_LABELS.get(name.removesuffix("+"), "text")
        found = read_labelled(label, box, content)
        if label == "picture":
            # The rest is the model's description of the picture, and not the page's text.
            found = [block for block in found if block.label in ("picture", "table")]
        if name == "text+" and found and blocks and found[0].label == blocks[-1].label == "text":
            found[0] = replace(found[0], continues=True)
        blocks += found
    return blocks


def _marked(output: str, marker: re.Pattern[str], scale: int) -> Iterator[tuple[str, Box, str]]:
    """Each block's label, box and content. What precedes the first marker is text."""
    before, *pieces = marker.split(output)
    yield "text", WHOLE_PAGE, before
    for name, numbers, content in zip(pieces[0::3], pieces[1::3], pieces[2::3], strict=True):
        yield name.strip(), read_box(numbers, scale, scale), content
