"""Counts and reads the pages of an Office or web file. The first call has a child process convert all of them."""

import pickle
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from triptych.documents.office.formats import FileType, file_type
from triptych.media.pages.file_pool import Converted
from triptych.settings import Limits
from triptych.text.page import Page
from triptych.types import Document, PageRef

if TYPE_CHECKING:
    from triptych.media.pages.source import PageSource


@dataclass(frozen=True)
class ConvertFile:
    file_type: FileType
    limits: Limits

    def run(self, data: bytes) -> Converted:
        """Each page is pickled apart, so that the caller can tell their size, and loads only the one that it needs."""
        from triptych.documents.office.convert import convert

        return tuple(pickle.dumps(page) for page in convert(data, self.file_type, self.limits))


def count_pages(pages: "PageSource", document: Document) -> int:
    """It counts those of a PDF or an image too."""
    converted = _converted(pages, document)
    return pages.count(document) if converted is None else len(converted)


def read_page(pages: "PageSource", page: PageRef, with_images: bool) -> Page | None:
    """It is None for a PDF or an image."""
    converted = _converted(pages, page.document)
    if converted is None:
        return None
    result: Page = pickle.loads(converted[page.index])
    if with_images:
        return result
    return replace(result, blocks=tuple(replace(block, image=None) for block in result.blocks))


def _converted(pages: "PageSource", document: Document) -> Converted | None:
    found = file_type(document)
    return pages.files.convert(document, ConvertFile(found, pages.limits)) if found else None
