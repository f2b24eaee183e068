"""HTML with a <div> for each block, as Chandra writes it. Tables in other grammars are read here too."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE, read_box
from triptych.documents.dialects.grammars.html_tree import Element, parse_html
from triptych.documents.dialects.grammars.inline import from_html
from triptych.documents.dialects.grammars.tables import html_cells
from triptych.text.markdown import list_item
from triptych.text.page import Block, Label
from triptych.types import Box

_LABELS: dict[str, Label] = {
    "Caption": "caption", "Footnote": "footnote", "Equation-Block": "formula", "Page-Header": "header",
    "Page-Footer": "footer", "Image": "picture", "Figure": "picture", "Diagram": "picture", "Section-Header": "heading",
    "Code-Block": "code", "Bibliography": "reference",
}  # fmt: skip
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_BLOCK_TAGS = (*_HEADINGS, "html", "body", "div", "center", "p", "ul", "ol", "li", "pre", "table", "hr")


def read_divs(output: str) -> list[Block]:
    return list(html_blocks(parse_html(output), "text", WHOLE_PAGE))


def html_blocks(parent: Element, label: Label, box: Box) -> Iterator[Block]:
    """The blocks inside an element. `label` is for its plain text."""
    for is_block, nodes in groupby(parent.children, _is_block):
        if is_block:
            for node in nodes:
                assert isinstance(node, Element)
                yield from _element_blocks(node, label, box)
        else:
            yield from _text_blocks(list(nodes), label, box)


def _is_block(node: Element | str) -> bool:
    if isinstance(node, str):
        return False
    return node.tag in _BLOCK_TAGS or (node.tag == "math" and node.attributes.get("display") == "block")


def _text_blocks(nodes: list[Element | str], label: Label, box: Box) -> Iterator[Block]:
    text = from_html(nodes)
    if not text:
        return
    filled = [node for node in nodes if from_html([node])]
    if label == "code":
        yield Block(label, box, Element("", children=nodes).raw_text.strip("\n"))
    elif label != "formula":
        yield Block(label, box, text, "##" if label == "heading" else "")
    elif len(filled) == 1 and isinstance(filled[0], Element) and filled[0].tag == "math":
        yield Block(label, box, filled[0].raw_text.strip())
    else:
        yield Block("text", box, text)


def _element_blocks(element: Element, label: Label, box: Box) -> Iterator[Block]:
    if "data-label" in element.attributes:
        yield from _labelled_blocks(element)
    elif element.tag == "table":
        for caption in element.children:
            if isinstance(caption, Element) and caption.tag == "caption":
                yield from html_blocks(caption, "caption", box)
        if cells := html_cells(element):
            yield Block("table", box, cells=cells)
    elif element.tag in ("math", "pre"):
        if element.raw_text.strip():
            yield Block("formula" if element.tag == "math" else "code", box, element.raw_text.strip("\n"))
    elif element.tag in _HEADINGS and label not in ("header", "footer", "caption"):
        level = int(element.tag[1])
        if text := from_html(element.children):
            yield Block("title" if level == 1 else "heading", box, text.replace("<br>", " "), "#" * level)
    elif element.tag in ("ul", "ol"):
        yield from _list_blocks(element, label, box)
    else:
        yield from html_blocks(element, label, box)


def _labelled_blocks(div: Element) -> Iterator[Block]:
    label = _LABELS.get(div.attributes["data-label"], "text")
    box = read_box(div.attributes.get("data-bbox", ""))
    if label == "picture":
        yield Block(label, box)
        label = "text"
    if div.attributes["data-label"] != "Blank-Page":
        yield from html_blocks(div, label, box)


def _list_blocks(parent: Element, label: Label, box: Box) -> Iterator[Block]:
    number = 0
    for child in parent.children:
        is_item = isinstance(child, Element) and child.tag == "li"
        number += is_item
        blocks = html_blocks(Element("", children=[child]), label, box)
        for index, block in enumerate(blocks):
            if block.label == "list_item":
                yield replace(block, depth=block.depth + 1)
            elif is_item and index == 0 and block.label == "text":
                yield list_item(replace(block, label="list_item"), f"{number}." if parent.tag == "ol" else "-")
            else:
                yield block
