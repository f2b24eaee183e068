"""Reads docling's tree of a document as a flat list of blocks, in reading order."""

import base64
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from docling_core.types.doc import (
    CodeItem,
    ContentLayer,
    DoclingDocument,
    InlineGroup,
    ListItem,
    NodeItem,
    PictureItem,
    RichTableCell,
    SectionHeaderItem,
    TableData,
    TableItem,
    TextItem,
)

from triptych.documents.office.inline import Span, marked_spans, read_spans, to_markdown, to_text
from triptych.documents.office.pages import Part
from triptych.documents.office.tables import filled
from triptych.errors import BadRequest
from triptych.media.images import decode_image
from triptych.settings import Limits
from triptych.text.page import Cell, Label

_LABELS: dict[str, Label] = {
    "caption": "caption", "footnote": "footnote", "reference": "reference", "page_header": "header",
    "page_footer": "footer",
}  # fmt: skip
_CHECKBOXES = {"checkbox_selected": "☒ ", "checkbox_unselected": "☐ "}


class BlockReader:
    """`captions` are the texts of paragraphs that are captions, although docling does not label them so."""

    def __init__(self, document: DoclingDocument, limits: Limits, captions: Iterable[str] = ()) -> None:
        self._document = document
        self._captions = set(map(_without_spaces, captions))
        self._max_pixels = limits.max_pixels

    def read(self, node: NodeItem) -> list[Part]:
        """The parts under a node, such as a slide."""
        return [part for child in self._children(node) for part in self._parts(child, depth=0)]

    def _children(self, node: NodeItem) -> list[Any]:
        """Hidden text and reviewers' comments are left out."""
        children = (child.resolve(self._document) for child in node.children)
        return [
            child
            for child in children
            if child.content_layer != ContentLayer.INVISIBLE and child.label != "comment_section"
        ]

    def _parts(self, node: Any, depth: int) -> Iterator[Part]:
        """`depth` is the number of list items around the node."""
        children = self._children(node)
        if isinstance(node, TableItem):
            yield from self._table(node, children)
            return
        if isinstance(node, PictureItem):
            yield from self._picture(node)
        elif isinstance(node, TextItem | InlineGroup):
            runs, children = self._runs(node)
            yield from self._paragraph(node, runs, depth)
        for child in children:
            for part in self._parts(child, depth + isinstance(node, ListItem)):
                yield _in_margin(part, node)

    def _runs(self, node: Any) -> tuple[list[TextItem], list[Any]]:
        """The items that make up a paragraph's text, and the nodes that follow them, such as a nested list."""
        children = self._children(node)
        if isinstance(node, InlineGroup):
            runs = []
            rest = []
            for child in children:
                if isinstance(child, TextItem | InlineGroup):
                    inner_runs, inner_rest = self._runs(child)
                    runs += inner_runs
                    rest += inner_rest
                else:
                    rest.append(child)
            return runs, rest
        # An item with mixed formatting has no text of its own.
        if not node.text and children and isinstance(children[0], InlineGroup):
            runs, rest = self._runs(children[0])
            return runs, rest + children[1:]
        return [node], children

    def _paragraph(self, node: Any, runs: list[TextItem], depth: int) -> Iterator[Part]:
        spans = _spans(runs)
        filled_spans = [span for span in spans if span.text.strip()]
        if not filled_spans:
            return
        label = _LABELS.get(runs[0].label.value, "text")
        if label == "text" and _without_spaces("".join(span.text for span in spans)) in self._captions:
            label = "caption"
        # These are bold or italic by their style, which is no emphasis.
        if node.label in ("title", "section_header") or label == "caption":
            spans = [replace(span, emphasis=span.emphasis.rstrip("*")) for span in spans]
        text = to_markdown(spans)
        if isinstance(node, CodeItem):
            language = node.code_language.value.lower()
            part = Part.of("code", node.text.strip("\n"), mark="" if language == "unknown" else language)
        elif node.label == "formula" or [span.style for span in filled_spans] == ["display_math"]:
            part = Part.of("formula", filled_spans[0].text.strip())
        elif node.content_layer == ContentLayer.NOTES:
            part = Part.of("footnote", text)
        elif node.label == "title" or isinstance(node, SectionHeaderItem):
            level = min(node.level + 1, 6) if isinstance(node, SectionHeaderItem) else 1
            # Hashes at the end of a heading would be taken for its closing marks.
            text = re.sub(r"(?<= )#+$", r"\\\g<0>", text)
            part = Part.of("heading" if level > 1 else "title", text, mark="#" * level)
        elif isinstance(node, ListItem):
            part = _list_item(node, spans, depth)
        else:
            part = Part.of(label, text)
        located = node if isinstance(node, TextItem) and node.prov else runs[0]
        yield replace(part, place=_place(located), links=_links(spans))

    def _table(self, table: TableItem, children: list[Any]) -> Iterator[Part]:
        """Pictures in its cells come after it."""
        for child in children:
            if child.label == "caption":
                yield from self._parts(child, depth=0)
        inside = [child for child in children if child.label != "caption"]
        items = [item for child in inside for item in self._descendants(child)]
        links = _links(_spans([item for item in items if isinstance(item, TextItem)]))
        if cells := self._cells(table.data):
            yield replace(Part.of("table", cells=cells), place=_place(table), links=links)
        for item in items:
            if isinstance(item, PictureItem):
                yield from self._picture(item)

    def _descendants(self, node: NodeItem) -> Iterator[NodeItem]:
        yield node
        for child in self._children(node):
            yield from self._descendants(child)

    def _cells(self, table: TableData) -> tuple[Cell, ...]:
        """There are none for a table without any text."""
        cells = []
        for cell in table.table_cells:
            if isinstance(cell, RichTableCell):
                text = "\n".join(self._lines(cell.ref.resolve(self._document)))
            else:
                text = to_text(list(marked_spans(cell.text, Span(""))))
            row = cell.start_row_offset_idx
            column = cell.start_col_offset_idx
            rows = max(min(cell.end_row_offset_idx, table.num_rows) - row, 1)
            columns = max(min(cell.end_col_offset_idx, table.num_cols) - column, 1)
            cells.append(Cell(text, row, column, rows, columns))
        return filled(list(dict.fromkeys(cells))) if any(cell.text for cell in cells) else ()

    def _lines(self, node: Any) -> Iterator[str]:
        """The text of a cell that holds paragraphs, lists or another table."""
        children = self._children(node)
        if isinstance(node, TableItem):
            for _, row in groupby(self._cells(node.data), lambda cell: cell.row):
                yield " | ".join(cell.text for cell in row)
            return
        if isinstance(node, TextItem | InlineGroup):
            runs, children = self._runs(node)
            if text := to_text(_spans(runs)):
                yield f"{node.marker or '-'} {text}" if isinstance(node, ListItem) else text
        for child in children:
            yield from self._lines(child)

    def _picture(self, picture: PictureItem) -> Iterator[Part]:
        """A chart becomes the table of its values. A picture that is only linked, or is a drawing, has no image."""
        chart = picture.meta.tabular_chart if picture.meta else None
        if chart and (cells := self._cells(chart.chart_data)):
            yield replace(Part.of("table", cells=cells), place=_place(picture))
            return
        part = replace(Part.of("picture"), place=_place(picture))
        if picture.image:
            # docling keeps a picture as a PNG in a data: URL.
            png = base64.b64decode(str(picture.image.uri).partition(",")[2])
            with suppress(BadRequest):
                image = decode_image(png, self._max_pixels)
                jpeg = io.BytesIO()
                image.save(jpeg, "JPEG", quality=90)
                part = replace(part, block=replace(part.block, image=jpeg.getvalue()), image_height=image.height)
        yield part


def _spans(runs: list[TextItem]) -> list[Span]:
    return [span for run in runs for span in (Span(_CHECKBOXES.get(run.label.value, "")), *read_spans(run))]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _links(spans: list[Span]) -> tuple[str, ...]:
    return tuple(span.link for span in spans if span.link)


def _place(item: Any) -> tuple[float, float, float, float] | None:
    return item.prov[0].bbox.as_tuple() if item.prov else None


def _list_item(item: ListItem, spans: list[Span], depth: int) -> Part:
    """Markdown numbers a list only as 1. or 1), so a marker such as 2.1 or (a) goes into the text."""
    marker = item.marker.strip()
    if re.fullmatch(r"\d{1,9}[.)]", marker):
        return Part.of("list_item", to_markdown(spans), mark=marker, depth=depth)
    shown = [Span(f"{marker} ")] if re.search(r"\w", marker) else []
    return Part.of("list_item", to_markdown(shown + spans), mark="-", depth=depth)


def _in_margin(part: Part, parent: Any) -> Part:
    """Labels the text in a Word file's headers and footers, and in a web page's <footer>."""
    if parent.label != "section" or parent.content_layer != ContentLayer.FURNITURE or not part.block.text:
        return part
    label: Label = "header" if "header" in parent.name else "footer"
    return replace(part, block=replace(part.block, label=label, mark=""))
