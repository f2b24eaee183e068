"""The neutral description of a page. Every producer renders it, and it is also the ground truth."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

INLINE = re.compile(r"<(b|i|sup|sub|a|note)>(.*?)</\1>")


@dataclass
class Cell:
    text: str
    row: int
    column: int
    rowspan: int = 1
    colspan: int = 1
    align: str = "left"
    bold: bool = False


@dataclass
class Block:
    """One title, subtitle, heading, paragraph, item, table, caption, code, formula, figure, address or fields."""

    type: str
    # The text may hold INLINE tags. Lines of code, addresses and fields end in "\n", and a tab follows a field's key.
    text: str = ""
    # This is the number of a heading, list item, formula or footnote, as printed.
    label: str = ""
    level: int = 0
    # The place is "full" (the page's width), "columns", or the "left" or "right" half of a side-by-side pair.
    place: str = "full"
    cells: list[Cell] = field(default_factory=list)
    header_rows: int = 0
    # These are the widths of a table's columns, in characters.
    widths: list[int] = field(default_factory=list)
    # A figure without bars is a raster picture.
    bars: dict[str, int] = field(default_factory=dict)
    tex: str = ""
    mathml: str = ""

    def rows(self) -> list[list[Cell]]:
        return [list(cells) for _, cells in groupby(self.cells, lambda cell: cell.row)]


@dataclass
class Style:
    """Lengths are in points, and colours are six hexadecimal digits."""

    width: float
    height: float
    margin: float
    font: str
    heading_font: str
    size: float
    leading: float
    title_scale: float
    heading_scale: float
    columns: int
    justified: bool
    hyphenated: bool
    indented: bool
    centered_title: bool
    accent: str
    # The rules are "grid", "booktabs", "zebra" or "none".
    rules: str
    stretch_tables: bool
    tagged: bool

    @property
    def gap(self) -> float:
        return 1.8 * self.size

    def width_of(self, block: Block) -> float:
        count = {"full": 1, "columns": self.columns}.get(block.place, 2)
        return (self.width - 2 * self.margin - (count - 1) * self.gap) / count

    def figure_size(self, block: Block) -> tuple[float, float]:
        width = min(0.92 * self.width_of(block), 26 * self.size, 0.9 * self.height)
        return width, width / 2

    def heading_size(self, level: int) -> float:
        return round(self.size * (1 + (self.heading_scale - 1) / level**2), 1)

    def column_widths(self, table: Block) -> list[float]:
        """Every column gets the room that it needs, except the widest, which wraps or stretches."""
        widths = [(0.58 * count + 1.2) * 0.9 * self.size for count in table.widths]
        spare = self.width_of(table) - sum(widths)
        if spare < 0 or self.stretch_tables:
            widths[widths.index(max(widths))] += spare
        return widths


@dataclass
class Page:
    name: str
    producer: str
    kind: str
    style: Style
    blocks: list[Block]
    header: str = ""
    footer: str = ""
    # A <note> tag in a paragraph refers to the footnote.
    footnote: str = ""

    def sections(self) -> Iterator[tuple[str, list[Block]]]:
        """Yields runs of blocks that are laid out together, as "full", "columns" or "pair"."""
        for place, blocks in groupby(self.blocks, lambda b: "pair" if b.place in ("left", "right") else b.place):
            yield place, list(blocks)

    def truth(self) -> dict[str, Any]:
        blocks = [*self.blocks, Block("footnote", self.footnote, label="1")] if self.footnote else self.blocks
        truth = asdict(self)
        del truth["footnote"]
        truth["blocks"] = [
            {key: value for key, value in asdict(block).items() if value and key not in ("widths", "mathml")}
            | {"text": plain(block.text), "markup": block.text}
            for block in blocks
        ]
        return truth


def runs(text: str) -> Iterator[tuple[str, str]]:
    """Yields each piece of the text with its inline tag, or with "" where it has none."""
    start = 0
    for match in INLINE.finditer(text):
        yield "", text[start : match.start()]
        yield match[1], match[2]
        start = match.end()
    yield "", text[start:]


def plain(text: str) -> str:
    return INLINE.sub(r"\2", text)


def halves(blocks: list[Block]) -> list[list[Block]]:
    return [[block for block in blocks if block.place == side] for side in ("left", "right")]


def grouped(blocks: list[Block]) -> Iterator[list[Block]]:
    """Yields the items of a list together, and every other block alone."""
    for is_list, group in groupby(blocks, lambda block: block.type == "item"):
        if is_list:
            yield list(group)
        else:
            yield from ([block] for block in group)


def nested(items: list[Block]) -> list[tuple[Block, list[Block]]]:
    """Pairs each outer list item with the items under it."""
    outer: list[tuple[Block, list[Block]]] = []
    for item in items:
        if item.level == 1:
            outer.append((item, []))
        else:
            outer[-1][1].append(item)
    return outer
