"""The content of a block whose label and box the parser has given apart from it."""

import re
from dataclasses import replace

from triptych.documents.dialects.grammars.inline import from_markdown
from triptych.documents.dialects.grammars.markdown import read_markdown
from triptych.documents.dialects.grammars.tables import OTSL_TAG, otsl_cells
from triptych.text.markdown import list_item
from triptych.text.page import Block, Label
from triptych.types import Box


def read_labelled(label: Label, box: Box, content: str) -> list[Block]:
    """Content that does not fit its label, such as prose in place of a table, is read as what it is."""
    content = content.strip("\n") if label == "code" else content.strip()
    if label == "picture":
        return [Block(label, box), *read_markdown(content, box)]
    if not content.strip():
        return []
    if label == "table" and OTSL_TAG.search(content):
        cells = otsl_cells(content)
        return [Block(label, box, cells=cells)] if cells else []
    if label == "formula":
        return _formulas(box, content)
    if label == "code" and not content.lstrip().startswith(("```", "~~~")):
        return [Block(label, box, content)]
    if label in ("title", "heading"):
        hashes = re.match(r"#{1,6}(?=\s)", content)
        mark = hashes[0] if hashes else "#" if label == "title" else "##"
        text = from_markdown(content[len(mark) :] if hashes else content)
        return [Block("title" if mark == "#" and label == "title" else "heading", box, text, mark)]
    return [_relabelled(block, label) for block in read_markdown(content, box)]


def _formulas(box: Box, content: str) -> list[Block]:
    if "$$" in content[2:-2] or r"\]" in content[:-2]:
        return read_markdown(re.sub(r"(\$\$|\\\])\s+(?=\$\$|\\\[)", "\\1\n", content), box)
    latex = re.sub(r"\A(?:\$\$?|\\[\[(])|(?:(?<!\\)\$\$?|\\[\])])\Z", "", content).strip()
    return [Block("formula", box, latex)] if latex else []


def _relabelled(block: Block, label: Label) -> Block:
    if label == "list_item":
        return list_item(replace(block, label=label)) if block.label == "text" else block
    if label in ("text", "table", "code") or block.label not in ("text", "list_item", "title", "heading"):
        return block
    # A footnote or a reference that begins with a number is no list.
    number = f"{block.mark} " if block.label == "list_item" and block.mark != "-" else ""
    return Block(label, block.box, number + block.text)
