"""Markdown with LaTeX and HTML tables, as olmOCR, LightOnOCR-2 and chat models write a page. It has no boxes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from markdown_it import MarkdownIt

from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE
from triptych.documents.dialects.grammars.html_divs import html_blocks
from triptych.documents.dialects.grammars.html_tree import parse_html
from triptych.documents.dialects.grammars.inline import from_markdown
from triptych.documents.dialects.grammars.tables import pipe_cells
from triptych.text.page import Block
from triptych.types import Box

# What CommonMark would misread or drop. Each may be cut off by the end of the output.
_SPECIAL_BLOCK = re.compile(
    r"""
      ^[ ]*(?P<fence>`{3,}|~{3,})(?P<language>[\w+\#-]*)[ ]*\n(?P<code>(?s:.*?))(?:^[ ]*(?P=fence)[ ]*$|\Z)
    | (?P<html><table\b[^<>]*>)
    | ^[ ]*\$\$(?P<dollars>(?s:(?!\$\$).)+)(?:\$\$[ ]*(?P<number>\(\w{1,4}(?:\.\w{1,4})?\))?[ ]*$|\Z)
    | ^[ ]*\\\[(?P<brackets>(?s:(?!\\\]).)+)(?:\\\][ ]*$|\Z)
    | (?P<pipes>^.*\|.*\n(?=.*\|)(?=.*-)[ |:-]+$(?:\n.*\|.*)*)
    | !\[(?P<picture>[^\]\n]*)\]\([^()\s]*\)(?:(?:\d+,){3}\d+)?
    """,
    re.MULTILINE | re.VERBOSE,
)
# It finds headings, lists and paragraphs. The rules that are left out would drop text, or take indented text for code.
_PARSER = MarkdownIt("zero", {"maxNesting": 100}).enable(["heading", "list", "hr"])
# The parser drops what is nested deeper than its limit, so a line with this many marks or this much indent is text.
_TOO_DEEP = re.compile(r"(?m)^[ \t]{40,}|^(?=(?:[ \t]*(?:[-+*]|\d+[.)])[ \t]){8})[ \t]*")


def read_page(output: str) -> list[Block]:
    """A chat model may put the whole page in a fence."""
    fenced = re.fullmatch(r"(?s)\s*```(?:markdown|md)\n(.*?)(?:\n```\s*)?", output)
    return read_markdown(fenced[1] if fenced else output, WHOLE_PAGE)


def read_markdown(source: str, box: Box) -> list[Block]:
    blocks: list[Block] = []
    position = 0
    while match := _SPECIAL_BLOCK.search(source, position):
        blocks += _prose_blocks(source[position : match.start()], box)
        position = match.end()
        if match["html"]:
            position = _table_end(source, match.start())
            blocks += html_blocks(parse_html(source[match.start() : position]), "text", box)
        elif match["fence"]:
            blocks.append(Block("code", box, match["code"].rstrip("\n"), match["language"]))
        elif match["pipes"]:
            blocks.append(Block("table", box, cells=pipe_cells(match["pipes"])))
        elif match["picture"] is not None:
            blocks.append(Block("picture", box))
        else:
            latex = match["dollars"] or match["brackets"]
            blocks.append(Block("formula", box, latex.strip(), (match["number"] or "").strip("()")))
    blocks += _prose_blocks(source[position:], box)
    return [block for block in blocks if block.text or block.cells or block.label == "picture"]


def _table_end(source: str, start: int) -> int:
    """A table that is never closed ends at the first blank line that no tag follows."""
    depth = 0
    for tag in re.finditer(r"<(/?)table\b[^<>]*>", source[start:]):
        depth += -1 if tag[1] else 1
        if not depth:
            return start + tag.end()
    blank_line = re.search(r"\n\n(?!\s*<)", source[start:])
    return start + blank_line.start() if blank_line else len(source)


def _prose_blocks(source: str, box: Box) -> Iterator[Block]:
    source = _TOO_DEEP.sub("\N{NO-BREAK SPACE}", source)
    lists = 0
    # What the next text becomes.
    pending = Block("text", box)
    for token in _PARSER.parse(source):
        if token.type in ("bullet_list_open", "ordered_list_open", "bullet_list_close", "ordered_list_close"):
            lists += token.nesting
        elif token.type == "heading_open":
            pending = Block("title" if token.markup == "#" else "heading", box, mark=token.markup)
        elif token.type in ("list_item_open", "list_item_close"):
            # An item without text of its own, such as a page's number with a full stop, is only its number.
            if pending.label == "list_item" and pending.mark != "-":
                yield Block("text", box, pending.mark)
            pending = Block("text", box)
            if token.nesting > 0:
                pending = Block(
                    "list_item", box, mark=token.info + token.markup if token.info else "-", depth=lists - 1
                )
        elif token.type == "inline":
            yield replace(pending, text=from_markdown(token.content))
            pending = Block("text", box)
