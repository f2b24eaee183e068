"""A PPTX file, with a page for each slide."""

from typing import Any

from docling.backend.mspowerpoint_backend import MsPowerpointDocumentBackend
from docling.datamodel.backend_options import MsPowerpointBackendOptions

from triptych.documents.office.backends import archive_options, open_backend
from triptych.documents.office.blocks import BlockReader
from triptych.documents.office.formulas import extend_office_math
from triptych.documents.office.pages import flowing_page, slide_page
from triptych.media.pages.source import check_page_count
from triptych.settings import Limits
from triptych.text.page import Page

_COMPATIBILITY = "{http://schemas.openxmlformats.org/markup-compatibility/2006}"


def read_pptx(data: bytes, limits: Limits) -> list[Page]:
    options = MsPowerpointBackendOptions(**archive_options(limits))
    backend = open_backend(MsPowerpointDocumentBackend, options, data, "pptx")
    check_page_count(backend.page_count(), limits.max_pages)
    # A slide that is left out of the show is still a part of the file.
    for slide in backend.pptx_obj.slides:
        slide.element.attrib.pop("show", None)
        _unwrap_shapes(slide.element)
    extend_office_math()
    document = backend.convert()
    reader = BlockReader(document, limits)
    groups = [child.resolve(document) for child in document.body.children]
    slides = [group for group in groups if group.label == "chapter"]
    pages = [
        slide_page(index, reader.read(slide), document.pages[index + 1].size) for index, slide in enumerate(slides)
    ]
    return pages or [flowing_page(0, [])]


def _unwrap_shapes(slide: Any) -> None:
    """PowerPoint saves a shape that has a formula as one of two alternatives, and docling would read neither."""
    for alternatives in list(slide.iter(f"{_COMPATIBILITY}AlternateContent")):
        shape = alternatives.find(f"{_COMPATIBILITY}Choice/{{*}}sp")
        if shape is not None:
            alternatives.getparent().replace(alternatives, shape)
