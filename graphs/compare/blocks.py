"""A page's blocks as HTML, with the words marked that the text layer lacks. A page's own text is always escaped."""

import re
from collections.abc import Callable, Collection, Sequence
from html import escape

from markdown_it import MarkdownIt

from graphs.compare.agreement import WORD, normal_form
from triptych.text.markdown import MATH
from triptych.text.page import Block, Cell

_INLINE = MarkdownIt("commonmark").enable("strikethrough")
_EMPHASIS = ("strong", "em", "s")


def blocks_html(blocks: Sequence[Block], marked: Collection[str]) -> str:
    return "".join(_block(block, marked) for block in blocks)


def _block(block: Block, marked: Collection[str]) -> str:
    match block.label:
        case "picture":
            return '<p class="picture">Picture</p>'
        case "table":
            return f'<div class="table">{_table(block.cells, marked)}</div>'
        case "formula":
            number = f"  ({block.mark})" if block.mark else ""
            return f'<pre class="formula">{escape(block.text + number)}</pre>'
        case "code":
            return f"<pre>{_text(block.text, marked)}</pre>"
        case "list_item":
            mark = "•" if block.mark == "-" else escape(block.mark)
            return f'<p class="item" style="--depth:{block.depth}">{mark} {_inline(block.text, marked)}</p>'
    return f'<p class="{block.label}">{_inline(block.text, marked)}</p>'


def _table(cells: Sequence[Cell], marked: Collection[str]) -> str:
    rows = [""] * max((cell.row + cell.rows for cell in cells), default=0)
    for cell in sorted(cells, key=lambda cell: cell.column):
        text = _with_math(cell.text, lambda part: _text(part, marked))
        rows[cell.row] += f'<td rowspan="{cell.rows}" colspan="{cell.columns}">{text}</td>'
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _inline(markdown: str, marked: Collection[str]) -> str:
    return _with_math(markdown, lambda part: _emphasised(part, marked))


def _with_math(text: str, write: Callable[[str], str]) -> str:
    """Formulas are shown as their LaTeX."""
    parts = re.split(f"({MATH})", text)
    return "".join(f"<code>{escape(part)}</code>" if index % 2 else write(part) for index, part in enumerate(parts))


def _emphasised(markdown: str, marked: Collection[str]) -> str:
    """Links lose their targets, so that the report refers to nothing outside itself."""
    html = ""
    for token in _INLINE.parseInline(markdown)[0].children or ():
        if token.tag in _EMPHASIS:
            html += f"<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>"
        elif token.type == "html_inline" and re.fullmatch(r"</?(su[pb]|u|br)>", token.content):
            html += token.content
        elif token.type in ("softbreak", "hardbreak"):
            html += " "
        else:
            html += _text(token.content, marked)
    return html


def _text(text: str, marked: Collection[str]) -> str:
    parts = re.split(f"({WORD.pattern})", text)
    return "".join(f"<mark>{escape(part)}</mark>" if normal_form(part) in marked else escape(part) for part in parts)
