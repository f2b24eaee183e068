"""A few PDFium processes, and the calls that count and render pages in them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from triptych.errors import BadRequest
from triptych.media.pages.child_pool import Child, ChildPool
from triptych.types import Box, Document, PageInfo

if TYPE_CHECKING:
    from triptych.media.pages.pdfium import Pdf

T = TypeVar("T", covariant=True)


class PdfCall(Protocol[T]):
    """It is pickled, and runs in a PDFium process. Its result must not be None, which asks for the document."""

    def run(self, pdf: "Pdf") -> T: ...


class CountPdfPages:
    def run(self, pdf: "Pdf") -> int:
        return pdf.count()


@dataclass(frozen=True)
class RenderPdfPage:
    index: int
    dpi: int

    def run(self, pdf: "Pdf") -> tuple[np.ndarray, PageInfo]:
        return pdf.render(self.index, self.dpi)


@dataclass(frozen=True)
class RenderPdfBox:
    index: int
    box: Box
    scale: float

    def run(self, pdf: "Pdf") -> np.ndarray:
        return pdf.render_box(self.index, self.box, self.scale)


class PdfPool:
    """It is thread-safe."""

    def __init__(self, size: int, timeout_seconds: float) -> None:
        self._children = ChildPool("triptych.media.pages.pdfium", "PDF", size, timeout_seconds)

    def call(self, document: Document, call: PdfCall[T]) -> T:
        def exchange(child: Child) -> T | BadRequest:
            key = (document.digest, document.password)
            child.pipe.send((key, call))
            result = child.receive()
            if result is None:
                child.pipe.send_bytes(document.data)
                child.pipe.send(document.password)
                result = child.receive()
            return result

        return self._children.run(exchange)
