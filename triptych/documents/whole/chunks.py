"""Cuts a document into chunks for search, which follow its sections and keep within a budget of tokens."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from triptych.documents.whole.elements import Element, Place
from triptych.documents.whole.tables import num_header_rows, rows_of
from triptych.text import markdown
from triptych.text.page import Block, Cell

MIN_CHUNK_TOKENS = 16
# Each chunk repeats its headings, and a file may make a heading of any length.
_MAX_HEADING_CHARACTERS = 1000
# The model that will read the chunks is unknown, so this count stands for its tokenizer, and errs on the high side.
_TOKEN = re.compile(r"[A-Za-z]{1,4}|\S")
# Where a long text is cut: after a sentence or a line, or else after a word.
_BREAKS = (re.compile(r"[.!?][\"')\]]*\s|[。！？\n]"), re.compile(r"\s"))  # noqa: RUF001


def count_tokens(text: str) -> int:
    """A token is up to four ASCII letters in a row, or any other character that is not white space."""
    return len(_TOKEN.findall(text))


@dataclass(frozen=True)
class _Piece:
    """An element, or as much of it as one chunk takes. `text` is Markdown."""

    block: Block
    text: str
    places: list[Place]


def chunks(elements: Iterable[Element], max_tokens: int, by_section: bool = True) -> Iterator[dict[str, Any]]:
    """Each word is in one chunk, apart from a long table's header. With `by_section`, a heading begins a new chunk."""
    chunk = _Chunk(max_tokens)
    for group in _bound_groups(elements):
        whole = [_Piece(element.block, element.markdown(), element.places()) for element in group]
        sizes = [count_tokens(piece.text) for piece in whole]
        first = group[0].first
        if first.label == "heading" and by_section:
            # Headings stay together only if each is inside the one before.
            if chunk.has_body or len(first.mark) <= max(chunk.headings, default=0):
                yield from chunk.take()
        elif sum(sizes) > chunk.room and chunk.has_body:
            yield from chunk.take()
        for element, piece, size in zip(group, whole, sizes, strict=True):
            if size > chunk.room and (chunk.room < max_tokens / 4 or (size <= max_tokens and element.label != "text")):
                yield from chunk.take()
            if element.label == "heading":
                chunk.enter(piece.block)
            pieces = [piece] if size <= chunk.room else _split(element, piece, chunk.room, max_tokens)
            for each in pieces:
                if count_tokens(each.text) > chunk.room:
                    yield from chunk.take()
                chunk.add(each)
    yield from chunk.take()


class _Chunk:
    """The chunk that is being filled. `headings` are those of the open sections, by level."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._pieces: list[_Piece] = []
        self.room = max_tokens
        self.has_body = False
        self.headings: dict[int, str] = {}

    def enter(self, heading: Block) -> None:
        self.headings = {level: text for level, text in self.headings.items() if level < len(heading.mark)}
        self.headings[len(heading.mark)] = " ".join(markdown.to_plain(heading.text).split())[:_MAX_HEADING_CHARACTERS]

    def add(self, piece: _Piece) -> None:
        self._pieces.append(piece)
        self.room -= count_tokens(piece.text)
        self.has_body |= piece.block.label != "heading"

    def take(self) -> Iterator[dict[str, Any]]:
        """Yields the chunk unless it is empty, and begins the next."""
        if self._pieces:
            places = list(dict.fromkeys(place for piece in self._pieces for place in piece.places))
            yield {
                "text": markdown.join((piece.block, piece.text) for piece in self._pieces),
                "headings": list(self.headings.values()),
                "pages": sorted({place.page for place in places}),
                "boxes": [place._asdict() for place in places],
                "tokens": self._max_tokens - self.room,
            }
        self._pieces = []
        self.room = self._max_tokens
        self.has_body = False


def _bound_groups(elements: Iterable[Element]) -> Iterator[list[Element]]:
    group: list[Element] = []
    for element in elements:
        if not element.parts:
            continue  # It is the comment for a failed page.
        if group and not element.is_bound:
            yield group
            group = []
        group.append(element)
    if group:
        yield group


def _split(element: Element, whole: _Piece, room: int, max_tokens: int) -> Iterator[_Piece]:
    """The first piece should fit `room`, and each must fit `max_tokens`."""
    # A quotation's marks on each line of code would not fit the budget.
    block = replace(whole.block, quote_depth=0) if whole.block.label == "code" else whole.block
    if block.cells:
        yield from _split_table(element, block, room, max_tokens)
        return
    fence = count_tokens(markdown.block_markdown(replace(block, text=""))) if block.label == "code" else max_tokens
    if fence < room / 2 and "```" not in block.text:
        for start, end in _cut(block.text, room - fence, max_tokens - fence):
            lines = block.text[start:end].rstrip().lstrip("\n")
            yield replace(whole, text=markdown.block_markdown(replace(block, text=lines)))
        return
    # The Markdown is longer than the text by a marker before it, and by any escapes.
    extra = max(len(whole.text) - len(block.text), 0)
    for start, end in _cut(whole.text, room, max_tokens):
        places = element.places(start - extra, end) or whole.places
        yield _Piece(block, whole.text[start:end].strip(), places)


def _cut(text: str, room: int, max_tokens: int) -> Iterator[tuple[int, int]]:
    """Yields where each piece starts and ends."""
    start = 0
    while overflow := next(islice(_TOKEN.finditer(text, start), room, None), None):
        end = overflow.start()
        for pattern, earliest in zip(_BREAKS, ((start + end) // 2, start + 1), strict=True):
            ends = [match.end() for match in pattern.finditer(text, earliest, end)]
            if ends and text[start : ends[-1]].strip():
                end = ends[-1]
                break
        yield start, end
        start = end
        room = max_tokens
    yield start, len(text)


def _split_table(element: Element, table: Block, room: int, max_tokens: int) -> Iterator[_Piece]:
    """Each piece begins with the header. A row that does not fit beside that is cut as plain text."""
    rows = rows_of(table)
    has_spans = any(cell.rows != 1 or cell.columns != 1 for cell in table.cells)
    write = markdown.html_table if has_spans else markdown.pipe_table
    bands = list(_bands(rows, num_header_rows(table)))
    header_end = bands.pop(0).stop
    header = [cell for row in rows[:header_end] for cell in row]

    def piece(band: range) -> _Piece:
        body = [replace(cell, row=cell.row - band.start + header_end) for index in band for cell in rows[index]]
        parts = [part for part in element.parts if part.start < band.stop and band.start < part.end]
        if not any(part.has_header for part in parts):
            parts.insert(0, element.parts[0])
        return _Piece(table, write((*header, *body)), [part.place for part in parts])

    def as_text(band: range) -> Iterator[_Piece]:
        text = "\n".join(" | ".join(markdown.escape(cell.text) for cell in rows[index]) for index in band)
        for start, end in _cut(text, max_tokens, max_tokens):
            yield _Piece(table, text[start:end].strip(), element.places(band.start, band.stop))

    header_size = count_tokens(write(tuple(header)))
    is_header_given = False
    taken = range(0)
    used = header_size
    for band in bands:
        size = count_tokens(piece(band).text) - header_size
        if taken and used + size > room:
            yield piece(taken)
            taken = range(0)
            used = header_size
        if used + size > room:
            room = max_tokens
        if used + size <= room:
            taken = range(taken.start if taken else band.start, band.stop)
            used += size
        else:
            yield from as_text(band if is_header_given else range(band.stop))
        is_header_given = True
    if taken:
        yield piece(taken)
    if not is_header_given:
        yield from as_text(range(header_end))


def _bands(rows: list[list[Cell]], header_rows: int) -> Iterator[range]:
    """The header, and then the shortest runs of rows that no cell spans out of."""
    start = 0
    end = header_rows
    for index, row in enumerate(rows):
        end = max(end, index + 1, *(cell.row + cell.rows for cell in row))
        if end == index + 1:
            yield range(start, end)
            start = end
