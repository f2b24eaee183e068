"""A document's paragraphs, tables and figures, each of which may be made of blocks on several pages."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from triptych.documents.whole.tables import num_rows, repeated_rows
from triptych.text import markdown
from triptych.text.page import Block, Cell

_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


class Place(NamedTuple):
    """A box in the pixels of a page's `dimensions`."""

    page: int
    top_left_x: int
    top_left_y: int
    bottom_right_x: int
    bottom_right_y: int


@dataclass(frozen=True)
class Part:
    """One block of an element. It gives the element's characters, or its table's rows, from `start` up to `end`."""

    place: Place
    start: int
    end: int
    # The block shows the table's header: it is the first, or it repeats that.
    has_header: bool = True


@dataclass
class Element:
    """`first` and `last` are its first and last block, as they stand on their pages.

    In a picture, `mark` is the image's id and `text` its description, and `link` leads to its file.
    """

    first: Block
    last: Block
    parts: list[Part]
    link: str = ""
    # A figure or a table, and the caption and the labels that belong to it, are bound to the one before them.
    is_bound: bool = False
    caption: str | None = None
    _text: str = ""
    _cells: list[Cell] = field(default_factory=list)

    @classmethod
    def of(cls, block: Block, place: Place) -> "Element":
        part = Part(place, 0, num_rows(block) if block.cells else len(block.text))
        return cls(block, block, [part], _text=block.text, _cells=list(block.cells))

    @property
    def label(self) -> str:
        return self.first.label

    @property
    def block(self) -> Block:
        """The whole element as one block."""
        return replace(self.first, text=self._text, cells=tuple(self._cells), continues=False)

    def add_text(self, block: Block, place: Place) -> None:
        if re.search(r"[^\W\d]-$", self._text) and block.text[:1].islower():
            self._text = self._text[:-1]
        elif not (self._text.endswith("-") or _UNSPACED.match(self._text[-1:])):
            self._text += " "
        self.parts.append(Part(place, len(self._text), len(self._text) + len(block.text)))
        self._text += block.text
        self.last = block

    def add_rows(self, block: Block, place: Place) -> None:
        """A repeated header is dropped."""
        skipped = repeated_rows(self.first, block)
        start = self.parts[-1].end
        self._cells += [replace(cell, row=cell.row - skipped + start) for cell in block.cells if cell.row >= skipped]
        self.parts.append(Part(place, start, start + num_rows(block) - skipped, has_header=skipped > 0))
        self.last = block

    def places(self, start: int = 0, end: int | None = None) -> list[Place]:
        """Where its characters or rows in that range stand, or where all of it does."""
        return [part.place for part in self.parts if end is None or (part.start < end and start < part.end)]

    def markdown(self) -> str:
        if self.label != "picture":
            return markdown.block_markdown(self.block)
        words = " ".join(self._text.split()) or self.first.mark
        alternative = re.sub(r"[][\\<`]", r"\\\g<0>", words)
        return f"![{alternative}]({self.link})"
