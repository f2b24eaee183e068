"""A tagged PDF's structure tree, which says which heading, paragraph or table cell each piece of text belongs to."""

import ctypes
import re
from dataclasses import dataclass, replace
from typing import Any

import pypdfium2.raw as raw

_MAX_ELEMENTS = 20_000
_MAX_DEPTH = 40
_MAX_SPAN = 200
_PARAGRAPHS = re.compile(r"P|H\d?|Title|LI|Caption|TOCI")


@dataclass(frozen=True)
class TaggedCell:
    """`table` and `row` only tell tables and rows apart. `position` counts the cells before this one in its row."""

    table: int
    row: int
    position: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Tag:
    """`paragraph` is the number of the element that holds the text, and `role` is that element's type, such as H2."""

    paragraph: int = 0
    role: str = ""
    cell: TaggedCell | None = None

    @property
    def heading_level(self) -> int:
        if self.role == "Title":
            return 1
        return int(self.role[1]) if re.fullmatch("H[1-6]", self.role) else 0


def read_tags(page: Any) -> dict[int, Tag]:
    """By marked-content id, in the tree's order, which is the order of reading."""
    tree = raw.FPDF_StructTree_GetForPage(page.raw)
    if not tree:
        return {}
    reader = _TreeReader()
    try:
        for index in range(raw.FPDF_StructTree_CountChildren(tree)):
            reader.visit(raw.FPDF_StructTree_GetChildAtIndex(tree, index), Tag(), None, 0)
    finally:
        raw.FPDF_StructTree_Close(tree)
    return reader.tags


class _TreeReader:
    def __init__(self) -> None:
        self.tags: dict[int, Tag] = {}
        self._count = 0

    def visit(self, element: Any, tag: Tag, place: TaggedCell | None, depth: int) -> None:
        """`place` is where in a table the element stands. PDFium gives no element that has nothing on this page."""
        if not element or depth > _MAX_DEPTH or self._count > _MAX_ELEMENTS:
            return
        self._count += 1
        buffer = ctypes.create_string_buffer(64)
        raw.FPDF_StructElement_GetType(element, buffer, len(buffer))
        role = buffer.raw.decode("utf-16-le", "replace").partition("\0")[0]
        if role == "Table":
            place = TaggedCell(self._count, 0, 0, 1, 1)
        elif role == "TR" and place:
            place = replace(place, row=self._count)
        elif role in ("TD", "TH") and place:
            cell = replace(place, rows=_span(element, b"RowSpan"), columns=_span(element, b"ColSpan"))
            tag = Tag(self._count, role, cell)
        elif _PARAGRAPHS.fullmatch(role):
            tag = replace(tag, paragraph=self._count, role=role)
        for index in range(raw.FPDF_StructElement_CountChildren(element)):
            content_id = raw.FPDF_StructElement_GetChildMarkedContentID(element, index)
            if content_id >= 0:
                self.tags.setdefault(content_id, tag)
                continue
            if role == "TR" and place:
                place = replace(place, position=index)
            self.visit(raw.FPDF_StructElement_GetChildAtIndex(element, index), tag, place, depth + 1)


def _span(element: Any, name: bytes) -> int:
    number = ctypes.c_float()
    for index in range(raw.FPDF_StructElement_GetAttributeCount(element)):
        attributes = raw.FPDF_StructElement_GetAttributeAtIndex(element, index)
        value = attributes and raw.FPDF_StructElement_Attr_GetValue(attributes, name)
        if value and raw.FPDF_StructElement_Attr_GetNumberValue(value, number) and 1 <= number.value <= _MAX_SPAN:
            return int(number.value)
    return 1
