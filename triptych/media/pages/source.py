"""A PDF, an image or a multi-page TIFF, as pages of pixels."""

from dataclasses import replace

import numpy as np
from PIL import Image

from triptych.errors import BadRequest
from triptych.media.images import count_pages, decode_image, open_image
from triptych.media.pages.ink import find_ink, is_blank, likely_rotations
from triptych.media.pages.pdf_pool import CountPdfPages, PdfPool, RenderPdfPage
from triptych.settings import Limits
from triptych.types import Document, PageInfo, PageRef

# Mail gateways, printers and download scripts put their own bytes before a PDF.
_MAX_PDF_OFFSET = 2**20


class PageSource:
    """It is thread-safe."""

    def __init__(self, limits: Limits, processes: int) -> None:
        self._limits = limits
        self._pdfs = PdfPool(processes, limits.render_seconds)

    def count(self, document: Document) -> int:
        max_pages = self._limits.max_pages
        if self._is_pdf(document):
            count = self._pdfs.call(document, CountPdfPages())
        else:
            try:
                count = count_pages(bytes(document.data), self._limits.max_pixels, max_pages + 1)
            except BadRequest as error:
                raise BadRequest(error.message.replace("not a", "not a PDF or a"), error.code) from None
        if count > max_pages:
            raise BadRequest(f"the document has more than {max_pages:,} pages, which is the limit.", "too_many_pages")
        return count

    def render(self, page: PageRef, dpi: int) -> tuple[Image.Image, PageInfo]:
        """Returns the page as a viewer displays it. `dpi` applies only to PDFs."""
        if self._is_pdf(page.document):
            pixels, page_info = self._pdfs.call(page.document, RenderPdfPage(page.index, dpi))
            return Image.fromarray(pixels), page_info
        image = decode_image(bytes(page.document.data), self._limits.max_pixels, page.index)
        x_dpi, y_dpi = (float(d) if 10 <= d <= 10_000 else 72.0 for d in image.info.get("dpi", (72, 72)))
        # A fax has about half the resolution vertically that it has horizontally.
        if 1.5 < x_dpi / y_dpi < 2.5:
            image = image.resize((image.width, round(image.height * x_dpi / y_dpi)))
        return image, PageInfo(*image.size, round(x_dpi))

    def inspect(self, page: PageRef, dpi: int) -> tuple[Image.Image, PageInfo]:
        """Renders a page, detects whether it is blank, and applies the likely rotation numbered `page.attempt`."""
        image, page_info = self.render(page, dpi)
        ink = find_ink(image)
        if is_blank(ink):
            # Yellow on white, or red on green, stands out in only some of the colour channels.
            ink = np.any([find_ink(channel) for channel in image.split()], axis=0)
            if is_blank(ink):
                return image, replace(page_info, blank=True, rotations=(0,))
        rotations = likely_rotations(ink)
        if rotations != (0,):
            # The pixels leave doubt, so the text layer's direction is tried first.
            rotations = tuple(dict.fromkeys(page_info.rotations + rotations))
        rotation = rotations[page.attempt or 0]
        if rotation:
            image = image.rotate(90 * rotation, expand=True)
        return image, replace(page_info, rotations=rotations, rotation=rotation)

    def _is_pdf(self, document: Document) -> bool:
        offset = bytes(document.data[:_MAX_PDF_OFFSET]).find(b"%PDF-")
        if offset <= 0:
            return offset == 0
        # An image's metadata may hold a PDF or its signature.
        try:
            open_image(bytes(document.data), self._limits.max_pixels)
        except BadRequest as error:
            return error.code == "invalid_image"
        return False
