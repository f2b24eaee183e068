"""Makes a searchable PDF. Child processes do the work: one call for each page, and one that writes the file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych.documents.office import is_office
from triptych.documents.searchable.text import ScannedText
from triptych.errors import BadRequest
from triptych.settings import Limits
from triptych.types import Document

if TYPE_CHECKING:
    from triptych.documents.searchable.overlay import Overlay
    from triptych.media.pages.pdfium import Pdf
    from triptych.media.pages.source import PageSource


@dataclass(frozen=True)
class ImageToPdf:
    limits: Limits

    def run(self, data: bytes) -> bytes:
        from triptych.documents.searchable.images import image_to_pdf

        return image_to_pdf(data, self.limits)


@dataclass(frozen=True)
class PlaceText:
    text: ScannedText

    def run(self, pdf: "Pdf") -> "Overlay":
        from triptych.documents.searchable.overlay import page_overlay

        return page_overlay(pdf, self.text)


@dataclass(frozen=True)
class AddOverlays:
    overlays: tuple["Overlay", ...]
    password: str | None

    def run(self, data: bytes) -> bytes:
        from triptych.documents.searchable.assemble import add_overlays

        return add_overlays(data, self.password, self.overlays)


def searchable_pdf(pages: "PageSource", document: Document, texts: Iterable[ScannedText]) -> bytes:
    """The document's pages, with the texts on them. A page that has no entry in `texts` is copied as it is.

    One page at a time is rendered, so memory grows only with the file's size and its compressed text.
    """
    if is_office(document):
        raise BadRequest("a searchable PDF can be made only of a PDF or an image.", "unsupported_document")
    if not pages.is_pdf(document):
        data = pages.files.call(document, ImageToPdf(pages.limits))
        document = Document(f"{document.digest}.pdf", len(data), data)
    overlays = {}
    for text in texts:
        overlay = pages.call_pdf(document, PlaceText(text)) if text.regions else None
        if overlay and overlay.characters:
            overlays[text.index] = overlay
    if not overlays:
        return bytes(document.data)
    return pages.files.call(document, AddOverlays(tuple(overlays.values()), document.password))
