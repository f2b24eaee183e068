"""What the model read on a page, as plain text in boxes. It is all that a searchable PDF needs of a parsed page."""

import re
from dataclasses import dataclass
from itertools import groupby

from markdown_it import MarkdownIt

from triptych.text.markdown import MATH
from triptych.text.page import UNKNOWN, Block, Page
from triptych.types import Box

_INLINE = MarkdownIt("commonmark").enable("strikethrough")


@dataclass(frozen=True)
class ScannedText:
    """`regions` are each block's box and text. `rotation` sets the page upright, as in `PageInfo`."""

    index: int
    rotation: int
    regions: tuple[tuple[Box, str], ...]


def scanned_text(page: Page) -> ScannedText:
    """A display formula is left out, since its LaTeX is not what the page shows."""
    read = [block for block in page.blocks if block.source == "model" and block.label not in ("formula", "picture")]
    regions = [(block.box, _plain_text(block).replace(UNKNOWN, "").strip()) for block in read]
    rotation = page.page_info.rotation if page.page_info else 0
    return ScannedText(page.index, rotation, tuple(region for region in regions if region[1]))


def _plain_text(block: Block) -> str:
    """A table has a line for each row."""
    if block.label == "code":
        return block.text
    if block.cells:
        rows = groupby(sorted(block.cells, key=lambda cell: (cell.row, cell.column)), lambda cell: cell.row)
        return "\n".join(" ".join(_without_latex(cell.text).replace("\n", " ") for cell in row) for _, row in rows)
    text = ""
    for token in _INLINE.parseInline(_without_latex(block.text))[0].children or []:
        if token.type in ("text", "code_inline"):
            text += token.content
        elif token.type in ("softbreak", "hardbreak") or token.content == "<br>":
            text += "\n"
    if block.label == "list_item" and block.mark:
        return f"{block.mark} {text}"
    return text


def _without_latex(text: str) -> str:
    """Keeps a formula's letters and digits, so that $CO_{2}$ is found as CO2."""
    return re.sub(rf"(?<!\\){MATH}", lambda formula: re.sub(r"\\[A-Za-z]+|[\\${}^_]", "", formula[0]), text)
