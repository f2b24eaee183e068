"""Reads Nemotron Parse's output.

For each block in reading order, the model writes a corner, Markdown, the opposite corner and a class.
"""

import re

from triptych.models.nemotron_parse.tabular import read_tabular, table_end
from triptych.text.dialect import Dialect
from triptych.text.markdown import list_item, without_html
from triptych.text.page import Block, Label
from triptych.types import Box

TASK = "</s><s><predict_bbox><predict_classes><output_markdown><predict_text_in_pic>"

_CORNER = r"<x_(\d+(?:\.\d+)?)><y_(\d+(?:\.\d+)?)>"
_BLOCK = re.compile(rf"(?s){_CORNER}(.*?)(?:{_CORNER}<class_([^>]*)>|(?=<x_\d)|\Z)")
_LABELS: dict[str, Label] = {
    "Title": "title", "Section-header": "heading", "List-item": "list_item", "Caption": "caption",
    "Page-header": "header", "Page-footer": "footer", "Footnote": "footnote", "Bibliography": "reference",
    "Formula": "formula", "Code": "code", "Picture": "picture", "Chart": "picture",
}  # fmt: skip


def read(output: str) -> list[Block]:
    blocks = []
    for match in _BLOCK.finditer(output):
        x0, y0, body, x1, y1, name = match.groups()
        # A block that was cut off reaches to the end of the page.
        left, right = sorted(min(float(x or 1), 1) for x in (x0, x1))
        top, bottom = sorted(min(float(y or 1), 1) for y in (y0, y1))
        blocks += _blocks(_LABELS.get(name, "text"), (left, top, right, bottom), body.replace("<tbc>", "").strip())
    return [block for block in blocks if block.text or block.cells or block.label == "picture"]


def _blocks(label: Label, box: Box, body: str) -> list[Block]:
    if label == "picture":
        return [Block(label, box), *_blocks("text", box, body)]
    if label == "formula":
        return [Block(label, box, re.sub(r"(?s)^(?:\$\$?|\\[\[(])\s*(.*?)\s*(?:\$\$?|\\[\])])$", r"\1", body))]
    if label == "code":
        fenced = re.fullmatch(r"(?s)```([\w+#-]*)\n(.*?)\n?```", body)
        return [Block(label, box, fenced[2], fenced[1]) if fenced else Block(label, box, body)]
    if start := re.search(r"\\begin\{tabular\}", body):
        end = table_end(body, start.start())
        table = Block("table", box, cells=read_tabular(body[start.start() : end]))
        return [*_blocks(label, box, body[: start.start()].strip()), table, *_blocks(label, box, body[end:].strip())]
    body = without_html(body)
    if label in ("title", "heading"):
        hashes = re.match(r"#{1,6}(?=\s)", body)
        default_mark = "#" if label == "title" else "##"
        mark = hashes[0] if hashes else default_mark
        return [Block(label, box, body.removeprefix(f"{mark} ").strip(), mark)]
    block = Block(label, box, body)
    return [list_item(block) if label == "list_item" else block]


NEMOTRON = Dialect(
    read,
    box=r"<[xy]_[\d.]+>",
    row_end=r"\\\\",
    opens=r"(?:^|<class_[^>]*>)\s*<x_[\d.]+><y_[\d.]+>$",
    dpi=150,
    max_tokens=8744,
    repetition_penalty=1.1,
)
