"""One document, made of its pages in two passes: the first finds the headings' levels, and the second joins blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any
from urllib.parse import quote

from triptych.documents.layout import pixel_box
from triptych.documents.whole.elements import Element, Place
from triptych.documents.whole.headings import Heading, assign_levels, find_headings, heading_text
from triptych.documents.whole.joining import body_bottom, join_pages
from triptych.documents.whole.stray_rows import with_stray_rows
from triptych.text import markdown
from triptych.text.page import Page


class WholeDocument:
    """It reads `pages` again for each result, and keeps only the headings. Figures' links lead to `figure_folder`."""

    def __init__(self, pages: Iterable[Page], figure_folder: str = "") -> None:
        self._pages = pages
        self._figure_folder = figure_folder
        self._headings: dict[tuple[int, int], Heading] = {}
        self._places: list[Place] = []
        bottoms = []
        is_whole = False
        for page in with_stray_rows(pages):
            is_whole |= page.is_whole
            bottoms.append(body_bottom(page))
            for heading in find_headings(page):
                assert page.page_info
                self._headings[page.index, heading.position] = heading
                self._places.append(Place(page.index, *pixel_box(page.blocks[heading.position].box, page.page_info)))
        # A few pages may have a footer that was taken for text.
        self._bottom = sorted(bottoms)[len(bottoms) * 9 // 10] if bottoms else 0.0
        if is_whole:
            for heading in self._headings.values():
                heading.level = heading.own_level
        else:
            assign_levels(list(self._headings.values()))

    def outline(self) -> list[dict[str, Any]]:
        pairs = zip(self._headings.values(), self._places, strict=True)
        return [{"level": heading.level, "text": heading.text, **place._asdict()} for heading, place in pairs]

    def elements(self) -> Iterator[Element]:
        for element in join_pages(map(self._with_levels, with_stray_rows(self._pages)), self._bottom):
            if element.label == "picture":
                element.link = quote(f"{self._figure_folder}/{element.first.mark}".lstrip("/"))
            yield element

    def write(self) -> tuple[str, list[dict[str, Any]]]:
        """The Markdown, and an entry for each figure."""
        texts = []
        figures = []
        for is_list, group in groupby(self.elements(), lambda element: element.label == "list_item"):
            if is_list:
                texts.append(markdown.join((element.block, element.markdown()) for element in group))
                continue
            for element in group:
                texts.append(element.markdown())
                if element.label == "picture":
                    caption = element.caption and markdown.to_plain(element.caption)
                    figures.append({"id": element.first.mark, "caption": caption, **element.parts[0].place._asdict()})
        return "\n\n".join(filter(None, texts)), figures

    def _with_levels(self, page: Page) -> Page:
        blocks = list(page.blocks)
        for position, block in enumerate(blocks):
            if heading := self._headings.get((page.index, position)):
                blocks[position] = replace(block, label="heading", text=heading_text(block), mark="#" * heading.level)
        return replace(page, blocks=tuple(blocks))
