"""DocTags, which granite-docling writes. docling-core reads them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from PIL import Image

from triptych.documents.dialect import Dialect
from triptych.documents.markdown import escape, list_item
from triptych.documents.page import Block, Cell, Label
from triptych.types import Box

INSTRUCTION = "Convert this page to docling."

_GRID = 500
_LABELS: dict[str, Label] = {
    "title": "title", "section_header": "heading", "list_item": "list_item", "caption": "caption",
    "footnote": "footnote", "reference": "reference", "page_header": "header", "page_footer": "footer",
}  # fmt: skip
_CHECKS = {"checkbox_selected": "[x] ", "checkbox_unselected": "[ ] "}
# docling-core drops all that looks like a tag, so a bracket of the page's own passes through it as this noncharacter.
_BRACKET = "\ufdd1"


def read(output: str) -> list[Block]:
    from docling_core.types.doc import ContentLayer, DoclingDocument
    from docling_core.types.doc.document import DocTagsDocument

    text = re.sub(rf"<(?!{_tags()}>)", _BRACKET, re.sub(r"<(/|l|lo|loc|loc_\d*)?$", "", output))
    # It has no use for the picture, but without one it gives list items no box.
    pages = DocTagsDocument.from_doctags_and_image_pairs([_repaired(text)], [Image.new("1", (_GRID, _GRID))])
    document = DoclingDocument.load_from_doctags(pages)
    items = document.iterate_items(with_groups=True, included_content_layers=set(ContentLayer))
    blocks, inlined = [], set()
    for item, _ in items:
        if item.label == "inline":
            children = [child.resolve(document) for child in item.children]
            inlined |= {child.self_ref for child in children}
            blocks += [Block("text", _box(children[0]), " ".join(map(_inline, children)))] if children else []
        elif hasattr(item, "prov") and item.self_ref not in inlined:
            blocks += _blocks(item)
    return [block for block in blocks if block.text or block.cells or block.label == "picture"]


@cache
def _tags() -> str:
    from docling_core.types.doc.tokens import DocumentToken

    known = {token.strip("</>") for token in DocumentToken.get_special_tokens((1, 1))}
    known |= {"group", "paragraph", "references", "smiles", *(f"section_header_level_{n}" for n in range(1, 7))}
    names = "|".join(map(re.escape, sorted(known)))
    return rf"(?:/?(?:{names}|(?:loc|key|value|link)_\d+|[a-z]+(?:_[a-z]+)*_(?:chart|code|image|structure|map)))"


def _repaired(text: str) -> str:
    """docling-core would drop an element that was cut off, and text in tags that it does not know."""
    text = re.sub(r"<(/?)(?:paragraph|references)>", r"<\1text>", text)
    text = re.sub(r"(?:<loc_\d+>)+", _ordered, text)
    containers = r"title|text|caption|footnote|formula|code|list_item|otsl|picture|chart|inline|key_value_region"
    containers += r"|(?:un)?ordered_list|page_(?:header|footer)|section_header_level_\d|checkbox_(?:un)?selected"
    unclosed: list[str] = []
    for closing, name in re.findall(rf"<(/?)({containers})>", text):
        if not closing:
            unclosed.append(name)
        elif name in unclosed:
            del unclosed[len(unclosed) - 1 - unclosed[::-1].index(name) :]
    text += "".join(f"</{name}>" for name in reversed(unclosed))
    return re.sub(r"(?s)(?<=<otsl>).*?(?=</otsl>)", _squared, text)


def _ordered(match: re.Match[str]) -> str:
    """A box has four coordinates, on the page, and in order."""
    numbers = [min(int(number[:4]), _GRID) for number in re.findall(r"\d+", match[0])[:4]]
    if len(numbers) < 4:
        return ""
    (left, right), (top, bottom) = sorted(numbers[::2]), sorted(numbers[1::2])
    return "".join(f"<loc_{n}>" for n in (left, top, max(right, left + 1), max(bottom, top + 1)))


def _squared(match: re.Match[str]) -> str:
    """Rows of one length, each with its end, as docling-core expects."""
    body, *captions = re.split(r"(?s)(<caption>.*?</caption>)", match[0])
    rows = (body + "".join(captions[1::2])).split("<nl>")
    widths = [len(re.findall(r"<(?:[felux]cel|[cr]hed|srow)>", row)) for row in rows]
    padded = [
        row + "<ecel>" * (max(widths) - width) + "<nl>" if width else row
        for row, width in zip(rows, widths, strict=True)
    ]
    return "".join(padded) + "".join(caption.replace("\n", " ") for caption in captions[::2])


def _blocks(item: Any) -> Iterator[Block]:
    label, box = item.label.value, _box(item)
    if label in ("table", "document_index") and hasattr(item, "data"):
        yield Block("table", box, cells=_cells(item.data))
    elif label in ("picture", "chart"):
        yield Block("picture", box)
        if item.meta and item.meta.tabular_chart:
            yield Block("table", box, cells=_cells(item.meta.tabular_chart.chart_data))
    elif label == "key_value_region":
        yield Block("text", box, escape(_plain(" ".join(cell.text for cell in item.graph.cells))))
    elif label == "formula":
        yield Block("formula", box, _plain(item.text))
    elif label == "code":
        language = re.sub(r"[^\w+#-]|^unknown$", "", item.code_language.value.lower())
        yield Block("code", box, re.sub(r"^<_[^>]+_>", "", _plain(item.text)), language)
    else:
        block = Block(_LABELS.get(label, "text"), box, _CHECKS.get(label, "") + escape(_plain(item.text)))
        if label == "list_item":
            yield list_item(block, item.marker or "-")
        else:
            level = 1 if label == "title" else item.level + 1 if label == "section_header" else 0
            yield replace(block, mark="#" * min(level, 6))


def _inline(item: Any) -> str:
    text = _plain(item.text)
    return escape(f"${text}$" if item.label == "formula" else text)


def _cells(table: Any) -> tuple[Cell, ...]:
    return tuple(
        Cell(_plain(c.text), c.start_row_offset_idx, c.start_col_offset_idx, c.row_span, c.col_span)
        for c in table.table_cells
    )


def _box(item: Any) -> Box:
    if not item.prov:
        return 0.0, 0.0, 1.0, 1.0
    box = item.prov[0].bbox
    return box.l / _GRID, box.t / _GRID, min(box.r / _GRID, 1), min(box.b / _GRID, 1)


def _plain(text: str) -> str:
    return text.replace(_BRACKET, "<").strip()


DOCTAGS = Dialect(
    read,
    box=r"<loc_\d+>",
    row_end="<nl>",
    opens=r"(?:(?:<loc_\d+>){3}<loc_\d+|<fcel|<[cr]hed|<srow)>?$",
    dpi=144,
    max_tokens=8192,
)
