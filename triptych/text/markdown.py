"""Blocks as Markdown. What was text on the page stays text."""

import html
import re
from collections.abc import Iterable
from dataclasses import replace

from triptych.text.page import Block, Cell

# As pandoc finds it, so that two prices are no formula.
MATH = r"\$(?=\S)[^$\n]*?(?<=\S)\$(?!\d)"
_SPECIAL = r"""
    \\(?=[!-/:-@\[-`{-~]|$) | [`*] | (?<![^\W_])_ | _(?![^\W_]) | ~(?=~) | &(?=\#?\w+;) | <(?=[A-Za-z/!?]) | \](?=[(:])
"""


def escape(text: str) -> str:
    """Plain text as inline Markdown. Formulas stay LaTeX."""

    def escaped(match: re.Match[str]) -> str:
        return _inert(match["math"]) if match["math"] else f"\\{match[0]}"

    return re.sub(rf"(?P<math>{MATH})|{_SPECIAL}", escaped, text, flags=re.VERBOSE)


def without_html(markdown: str) -> str:
    """A model's own Markdown. It marks raised, lowered and underlined text, and line breaks; other tags are text."""

    def changed(match: re.Match[str]) -> str:
        return _inert(match["math"]) if match["math"] else match["code"] or "&lt;"

    spans = rf"(?P<math>{MATH}|\\\(.*?\\\))|(?P<code>(?<![`\\])`[^`\n]+`(?!`))"
    return re.sub(rf"{spans}|<(?!/?(?:su[pb]|u|br)>)(?=[A-Za-z/!?])", changed, markdown)


def list_item(block: Block, otherwise: str = "-") -> Block:
    """The page's own number or bullet takes the place of Markdown's."""
    if own := re.match(r"(?:(\d{1,9}[.)])|[-+•·●▪◦\u2013]|\\?\*)\s+", block.text):
        return replace(block, text=block.text[own.end() :], mark=own[1] or "-")
    return replace(block, mark="-" if re.match(r"[(\[]?\w{1,4}[.)\]]\s", block.text) else otherwise)


def block_markdown(block: Block) -> str:
    """A picture has none of its own. Its link is the page's to write."""
    match block.label:
        case "table":
            return (
                pipe_table(block.cells)
                if all(c.rows == c.columns == 1 for c in block.cells)
                else html_table(block.cells)
            )
        case "formula":
            # A comment ends with its line.
            lines = [" ".join(line.split()) for line in _inert(block.text).splitlines() if line.strip()]
            return "\n".join(("$$", *lines, "$$")) if re.search(r"(?<!\\)%", block.text) else f"$${' '.join(lines)}$$"
        case "code":
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", block.text)))
            return f"{fence}{block.mark}\n{block.text}\n{fence}"
        case "title" | "heading":
            return f"{block.mark} {' '.join(block.text.split())}"
    # At the start of a line, these would make a heading, a quotation or a rule.
    text = re.sub(r"(?m)^[ \t]*(?=#{1,6}(\s|$)|>|[-=]+\s*$)", r"\\", block.text)
    return f"{block.mark} {text}".lstrip() if block.label == "list_item" else text


def join(parts: Iterable[tuple[Block, str]]) -> str:
    """A page from its blocks and their Markdown. Headers and footers are left out."""
    out, previous = "", None
    for block, text in parts:
        if text and block.label not in ("header", "footer"):
            out += ("\n" if block.label == previous == "list_item" else "\n\n") + text
            previous = block.label
    return out.lstrip("\n")


def pipe_table(cells: tuple[Cell, ...]) -> str:
    """The first row is the heading. A cell that spans several is repeated in each."""
    if not cells:
        return ""
    grid = [[""] * max(c.column + c.columns for c in cells) for _ in range(max(c.row + c.rows for c in cells))]
    for cell in cells:
        text = escape(cell.text).replace("|", r"\|").replace("\n", "<br>")
        for row in grid[cell.row : cell.row + cell.rows]:
            row[cell.column : cell.column + cell.columns] = [text] * cell.columns
    return "\n".join(f"| {' | '.join(row)} |" for row in (grid[0], ["---"] * len(grid[0]), *grid[1:]))


def html_table(cells: tuple[Cell, ...]) -> str:
    rows = [""] * max((cell.row + cell.rows for cell in cells), default=0)
    for cell in sorted(cells, key=lambda cell: cell.column):
        tag = "td" if cell.row else "th"
        spans = "".join(f' {name}span="{n}"' for name, n in (("row", cell.rows), ("col", cell.columns)) if n > 1)
        text = html.escape(cell.text, quote=False).replace("\n", "<br>")
        rows[cell.row] += f"<{tag}{spans}>{text}</{tag}>"
    return "\n".join(("<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"))


def _inert(latex: str) -> str:
    """A space changes no formula, and keeps a renderer that knows no LaTeX from seeing a tag or a link."""
    return re.sub(r"<(?=[A-Za-z/!?])|\](?=\()", r"\g<0> ", latex)
