"""A PDF, an image or a multi-page TIFF, as pages of pixels."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from PIL import Image

from triptych.errors import BadRequest
from triptych.media.images import count_pages, decode_image, open_image
from triptych.media.pages.file_pool import FilePool
from triptych.media.pages.ink import LETTER_PIXELS, find_ink, find_text, is_blank, likely_rotations
from triptych.media.pages.parts import cut_at_blank_bands
from triptych.media.pages.pdf_pool import CountPdfPages, PdfCall, PdfPool, RenderPdfBox, RenderPdfPage
from triptych.settings import Limits
from triptych.types import Box, Crop, Document, PageInfo, PageRef

# Mail gateways, printers and download scripts put their own bytes before a PDF.
_MAX_PDF_OFFSET = 2**20
# In pixels. Parsers shrink a page to about the first size, and a part with its margins stays within that.
_MODEL_SIDE = 2048
_PART_SIDE = 1920
_TILE = 512
# A page that is this much longer than it is wide loses too much in that.
_MAX_ASPECT = 2.3
_MAX_PARTS = 64

T = TypeVar("T")


class PageSource:
    """It is thread-safe."""

    def __init__(self, limits: Limits, processes: int) -> None:
        self.limits = limits
        self._pdfs = PdfPool(processes, limits.render_seconds)
        self.files = FilePool(processes, limits.decode_seconds)

    def count(self, document: Document) -> int:
        max_pages = self.limits.max_pages
        if self.is_pdf(document):
            count = self._pdfs.call(document, CountPdfPages())
        else:
            try:
                count = count_pages(bytes(document.data), self.limits.max_pixels, max_pages + 1)
            except BadRequest as error:
                raise BadRequest(error.message.replace("not a", "not a PDF or a"), error.code) from None
        check_page_count(count, max_pages)
        return count

    def render(self, page: PageRef, dpi: int) -> tuple[Image.Image, PageInfo]:
        """Returns the page as a viewer displays it. `dpi` applies only to PDFs."""
        if self.is_pdf(page.document):
            pixels, page_info = self._pdfs.call(page.document, RenderPdfPage(page.index, dpi))
            return Image.fromarray(pixels), page_info
        image = decode_image(bytes(page.document.data), self.limits.max_pixels, page.index)
        x_dpi, y_dpi = resolution(image)
        if x_dpi != y_dpi:
            image = image.resize((image.width, round(image.height * x_dpi / y_dpi)))
        return image, PageInfo(*image.size, round(x_dpi))

    def inspect(self, page: PageRef, dpi: int) -> tuple[Image.Image, PageInfo]:
        """Renders a page or its crop for a parser, at the likely rotation numbered `page.attempt`.

        A page that is blank, or must be read in parts, says so in its `PageInfo`.
        """
        crop = page.crop
        image, page_info = self._render_crop(page, crop, dpi) if crop else self.render(page, dpi)
        if not crop and (parts := _parts(image, page_info)):
            return image, replace(page_info, parts=parts, rotations=(0,))
        ink = find_ink(image)
        if is_blank(ink):
            # Yellow on white, or red on green, stands out in only some of the colour channels.
            ink = np.any([find_ink(channel) for channel in image.split()], axis=0)
            if is_blank(ink):
                return image, replace(page_info, blank=True, rotations=(0,))
        if crop and crop.rotation is not None:
            rotations: tuple[int, ...] = (crop.rotation,)
        elif (rotations := likely_rotations(ink)) != (0,):
            # The pixels leave doubt, so the text layer's direction is tried first.
            rotations = tuple(dict.fromkeys(page_info.rotations + rotations))
        rotation = rotations[page.attempt or 0]
        if rotation:
            image = image.rotate(90 * rotation, expand=True)
        text_boxes = tuple(find_text(np.rot90(ink, rotation)))
        return image, replace(page_info, rotations=rotations, rotation=rotation, text_boxes=text_boxes)

    def call_pdf(self, document: Document, call: PdfCall[T]) -> T | None:
        """Runs the call in a PDFium process. It is None for a document that is no PDF."""
        return self._pdfs.call(document, call) if self.is_pdf(document) else None

    def is_pdf(self, document: Document) -> bool:
        offset = bytes(document.data[:_MAX_PDF_OFFSET]).find(b"%PDF-")
        if offset <= 0:
            return offset == 0
        # An image's metadata may hold a PDF or its signature.
        try:
            open_image(bytes(document.data), self.limits.max_pixels)
        except BadRequest as error:
            return error.code == "invalid_image"
        return False

    def _render_crop(self, page: PageRef, crop: Crop, dpi: int) -> tuple[Image.Image, PageInfo]:
        if self.is_pdf(page.document):
            image = Image.fromarray(self._pdfs.call(page.document, RenderPdfBox(page.index, crop.box, crop.scale)))
        else:
            whole, _ = self.render(page, dpi)
            image = whole.crop(tuple(np.multiply(crop.box, whole.size * 2)))
            image.thumbnail((_PART_SIDE, _PART_SIDE))
        view = crop.box
        if crop.kind == "text":
            image, view = _on_paper(image, crop.box, is_sideways=crop.rotation in (1, 3))
        return image, PageInfo(*image.size, dpi, crop=crop, view=view)


def check_page_count(count: int, max_pages: int) -> None:
    if count > max_pages:
        raise BadRequest(f"the document has more than {max_pages:,} pages, which is the limit.", "too_many_pages")


def resolution(image: Image.Image) -> tuple[float, float]:
    """Dots per inch across and down. They differ only for a fax, which has about half as many down."""
    x_dpi, y_dpi = (float(d) if 10 <= d <= 10_000 else 72.0 for d in image.info.get("dpi", (72, 72)))
    return x_dpi, y_dpi if 1.5 < x_dpi / y_dpi < 2.5 else x_dpi


def _parts(image: Image.Image, page_info: PageInfo) -> tuple[Crop, ...]:
    """There are none for a page whose letters stay legible when the model shrinks it."""
    short, long = sorted(image.size)
    is_strip = long > _MAX_ASPECT * short and long > 1.25 * _MODEL_SIDE
    letter_pixels = page_info.letter_pixels
    has_small_letters = 0 < letter_pixels * _MODEL_SIDE / long < LETTER_PIXELS / 2.5 and long > _MODEL_SIDE
    if not (is_strip or has_small_letters):
        return ()
    zoom = max(LETTER_PIXELS / letter_pixels, 1) if letter_pixels else 1
    # A wide scan is cut into parts of its whole width, which are then shrunk.
    side = max(_PART_SIDE / zoom, long / _MAX_PARTS, (image.width * image.height / _MAX_PARTS) ** 0.5)
    if not letter_pixels:
        side = max(side, 1.4 * short)
    ink = find_ink(image, round(long * min(_MODEL_SIDE / short, 1)))
    boxes = cut_at_blank_bands(ink, max(round(side * max(ink.shape) / long) - 16, 8))
    rotation = page_info.rotations[0] if page_info.rotations else None
    return tuple(Crop(box, "text", page_info.scale * zoom, rotation) for box in boxes[: 4 * _MAX_PARTS])


def _on_paper(image: Image.Image, box: Box, is_sideways: bool) -> tuple[Image.Image, Box]:
    """Centres a crop on blank paper of whole tiles, so that the model neither stretches it nor meets text at an edge.

    It also returns the paper's place on the page.
    """
    least = (_TILE, 2 * _TILE) if is_sideways else (2 * _TILE, _TILE)
    size = np.maximum(-(-(np.array(image.size) + 48) // _TILE) * _TILE, least)
    offset = (size - image.size) // 2
    pixels = np.asarray(image)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    paper = Image.new("RGB", tuple(size.tolist()), tuple(np.median(border, 0).astype(int).tolist()))
    paper.paste(image, tuple(offset.tolist()))
    unit = np.subtract(box[2:], box[:2]) / image.size
    left, top = (box[:2] - offset * unit).tolist()
    right, bottom = (box[:2] + (size - offset) * unit).tolist()
    return paper, (left, top, right, bottom)
