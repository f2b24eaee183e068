"""The text inside a block or a cell, from a parser's Markdown or HTML."""

import re

from triptych.documents.dialects.grammars.html_tree import Element, parse_html
from triptych.text.markdown import MATH, escape, without_html

_EMPHASIS = {"b": "**", "strong": "**", "i": "*", "em": "*", "s": "~~", "del": "~~"}
_LINE_TAGS = ("p", "div", "li", "tr", "caption", "pre", "h1", "h2", "h3", "h4", "h5", "h6")


def with_dollars(text: str) -> str:
    r"""Respells each \( formula \) as $formula$."""
    return re.sub(r"(?s)\\\(((?:(?!\\\().)+?)\\\)", lambda match: _inline_math(match[1]), text)


def from_markdown(text: str) -> str:
    """A block's text. HTML and links to images stay text, so that showing the result runs and fetches nothing."""
    text = re.sub(r"<br\s*/>", "<br>", with_dollars(text.strip()))
    return without_html(text).replace("![", r"!\[")


def from_html(nodes: list[Element | str]) -> str:
    """A block's text."""
    return _tidy("".join(map(_as_markdown, nodes))).replace("\n", "<br>")


def cell_from_html(nodes: list[Element | str]) -> str:
    return _tidy(with_dollars("".join(map(_as_plain, nodes))))


def cell_from_markdown(text: str) -> str:
    def unmarked(match: re.Match[str]) -> str:
        return match["math"] or match["bold"] or match["escaped"]

    pattern = rf"(?P<math>{MATH})|\*\*(?P<bold>.+?)\*\*|\\(?P<escaped>[|*_#$&%<>\[\]`~])"
    # With a space at the end, a last word such as "<a" is not taken for a tag that was cut off.
    return re.sub(pattern, unmarked, cell_from_html(parse_html(f"{text} .").children).removesuffix(".")).strip()


def _as_markdown(node: Element | str) -> str:
    if isinstance(node, str):
        return escape(re.sub(r"\s+", " ", node))
    if node.tag in ("math", "input", "br", "img"):
        return escape(_as_plain(node))
    inner = "".join(map(_as_markdown, node.children))
    if node.tag in _LINE_TAGS:
        return f"\n{inner}\n"
    if not inner.strip():
        return inner
    if node.tag in ("sup", "sub", "u"):
        return f"<{node.tag}>{inner}</{node.tag}>"
    if mark := _EMPHASIS.get(node.tag):
        # Markdown's marks must touch the words.
        return inner.replace(inner.strip(), f"{mark}{inner.strip()}{mark}", 1)
    return inner


def _as_plain(node: Element | str) -> str:
    if isinstance(node, str):
        return re.sub(r"\s+", " ", node)
    inner = "".join(map(_as_plain, node.children))
    match node.tag:
        case "math":
            return _inline_math(inner)
        case "input":
            if node.attributes.get("type") in ("checkbox", "radio"):
                return "☑ " if "checked" in node.attributes else "☐ "
            return node.attributes.get("value", "")
        case "br":
            return "\n"
        case "sup" | "sub" if inner.strip():
            return f"${'^' if node.tag == 'sup' else '_'}{{{inner.strip()}}}$"
        case "td" | "th":
            return f" {inner} "
    return f"\n{inner}\n" if node.tag in _LINE_TAGS else inner


def _inline_math(latex: str) -> str:
    return f"${' '.join(latex.split())}$" if latex.strip() else ""


def _tidy(text: str) -> str:
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
