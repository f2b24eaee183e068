"""Writes a page's blocks as Markdown. Text on the page is escaped, so that it never becomes markup."""

import html
import re
from collections.abc import Iterable
from dataclasses import replace

from triptych.text.page import Block, Cell

# Inline math, by pandoc's rule, under which two prices in a line are not a formula.
MATH = r"\$(?=\S)[^$\n]*?(?<=\S)\$(?!\d)"
# The characters that would be markup where they stand.
_SPECIAL = r"""
    \\(?=[!-/:-@\[-`{-~]|$) | [`*] | (?<![^\W_])_ | _(?![^\W_]) | ~(?=~) | &(?=\#?\w+;) | <(?=[A-Za-z/!?]) | \](?=[(:])
"""


def escape(text: str) -> str:
    """Escapes plain text as inline Markdown. Formulas stay LaTeX."""

    def escaped(match: re.Match[str]) -> str:
        return _safe_latex(match["math"]) if match["math"] else f"\\{match[0]}"

    return re.sub(rf"(?P<math>{MATH})|{_SPECIAL}", escaped, text, flags=re.VERBOSE)


def to_plain(markdown: str) -> str:
    """A block's text as the page shows it, without links' targets, tags and escapes."""
    text = re.sub(r"(?<!\\)\[((?:\\.|[^][\\])*)\]\([^)\s]*\)", r"\1", markdown)
    text = re.sub(r"(?<!\\)(</?(?:su[pb]|u|del)>|\*\*|~~|`)", "", text.replace("<br>", " "))
    return re.sub(r"\\([!-/:-@\[-`{-~])", r"\1", text)


def without_html(markdown: str) -> str:
    """Escapes the HTML tags in a model's Markdown, except for <sup>, <sub>, <u> and <br>."""

    def changed(match: re.Match[str]) -> str:
        return _safe_latex(match["math"]) if match["math"] else match["code"] or "&lt;"

    spans = rf"(?P<math>{MATH}|\\\(.*?\\\))|(?P<code>(?<![`\\])`[^`\n]+`(?!`))"
    return re.sub(rf"{spans}|<(?!/?(?:su[pb]|u|br)>)(?=[A-Za-z/!?])", changed, markdown)


def list_item(block: Block, otherwise: str = "-") -> Block:
    """Moves the page's own number or bullet from the item's text to its `mark`."""
    if own := re.match(r"(?:(\d{1,9}[.)])|[-+•·●▪◦\u2013]|\\?\*)\s+", block.text):
        return replace(block, text=block.text[own.end() :], mark=own[1] or "-")
    return replace(block, mark="-" if re.match(r"[(\[]?\w{1,4}[.)\]]\s", block.text) else otherwise)


def block_markdown(block: Block) -> str:
    """For a picture, the caller writes the link."""
    text = _unquoted_markdown(block)
    if not text or not block.quote_depth:
        return text
    return "\n".join(
        ("> " * block.quote_depth + line) if line else ">" * block.quote_depth for line in text.split("\n")
    )


def _unquoted_markdown(block: Block) -> str:
    match block.label:
        case "table":
            has_spans = any(cell.rows != 1 or cell.columns != 1 for cell in block.cells)
            return html_table(block.cells) if has_spans else pipe_table(block.cells)
        case "formula":
            # A LaTeX comment runs to the end of its line, so a formula with one keeps its line breaks.
            lines = [" ".join(line.split()) for line in _safe_latex(block.text).splitlines() if line.strip()]
            if block.mark:
                lines.append(rf"\tag{{{block.mark}}}")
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
    """Joins the Markdown of a page's blocks. Headers and footers are left out."""
    out = ""
    previous = None
    # By each open list's depth, the column at which its last item's text begins. A nested item is indented to that.
    indents: dict[int, int] = {}
    for block, text in parts:
        if not text or block.label in ("header", "footer"):
            continue
        if block.continues and previous:
            out = (out[:-1] if re.search(r"[^\W\d]-$", out) else f"{out} ") + text
            continue
        is_in_list = previous == ("list_item", block.quote_depth) and block.label == "list_item"
        if block.label == "list_item":
            indents = {depth: column for depth, column in indents.items() if is_in_list and depth < block.depth}
            indent = max(indents.values(), default=0)
            indents[block.depth] = indent + len(block.mark) + 1
            quotes = "> " * block.quote_depth if text.startswith(">") else ""
            text = quotes + " " * indent + text.removeprefix(quotes)
        out += ("\n" if is_in_list else "\n\n") + text
        previous = (block.label, block.quote_depth)
    return out.lstrip("\n")


def pipe_table(cells: tuple[Cell, ...]) -> str:
    """The first row is the heading. A cell that spans several is repeated in each."""
    if not cells:
        return ""
    num_rows = max(cell.row + cell.rows for cell in cells)
    num_columns = max(cell.column + cell.columns for cell in cells)
    grid = [[""] * num_columns for _ in range(num_rows)]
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


def _safe_latex(latex: str) -> str:
    """Inserts spaces, which LaTeX ignores, so that a renderer without math sees no HTML tag or link."""
    return re.sub(r"<(?=[A-Za-z/!?])|\](?=\()", r"\g<0> ", latex)
