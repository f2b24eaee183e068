"""The process that reads PDFs. PDFium is not thread-safe, and a bad file can crash or stall it.

It receives a document's key and a `PdfCall`, and answers with a result or an error. If it does not have that document
open, it first answers None, and is then sent the file and its password.
"""

import ctypes
import io
import logging
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from triptych.errors import BadRequest
from triptych.media.pages.child_pool import run_as_child
from triptych.media.pages.forms import field_value
from triptych.media.pages.ink import LETTER_PIXELS
from triptych.types import Box, PageInfo

# In pixels. No parser looks at more, so a poster is rendered at a lower resolution.
_LONGEST_SIDE = 2560
_LONGEST_CROP = 1920
_STRIP_WIDTH = 1280
_LONGEST_STRIP = 30_000
# Smaller letters, and a smaller scan, are enlarged.
_MIN_LETTER_PIXELS = 10
_MIN_SCAN_SIDE = 800
_MAX_CHARACTERS = 50_000
_MAX_FORM_FIELDS = 1000
_MAX_OPEN_DOCUMENTS = 4
# PDFium keeps the fonts and images of every page that it has rendered, until the document is closed.
_PAGES_BEFORE_REOPENING = 32
_OBJECT_START = re.compile(rb"\d\s+obj\b")


class Pdf:
    def __init__(self, data: bytes, password: str | None) -> None:
        # PDFium looks for the header only in the first 1,024 bytes.
        self._data = data[data.index(b"%PDF-") :]
        self._password = password
        self._pages_loaded = 0
        self._open_pages = 0
        # A page's dictionary may be inside a compressed object stream.
        self._may_have_user_units = b"/UserUnit" in data or b"/ObjStm" in data
        self._reader: Any = None
        self._document = self._open()

    def count(self) -> int:
        return len(self._document)

    def unlocked_copy(self) -> tuple[io.BytesIO, int | None]:
        """The file as PDFium reads it, mended and decrypted. If it was encrypted, this also returns its permissions."""
        copy = io.BytesIO()
        self._document.save(copy, flags=raw.FPDF_REMOVE_SECURITY)
        is_encrypted = raw.FPDF_GetSecurityHandlerRevision(self._document) >= 0
        return copy, raw.FPDF_GetDocPermissions(self._document) if is_encrypted else None

    @contextmanager
    def page(self, index: int) -> Iterator[Any]:
        if not self._open_pages and self._pages_loaded >= _PAGES_BEFORE_REOPENING:
            self._pages_loaded = 0
            self._document.close()
            self._document = self._open()
        self._pages_loaded += 1
        page = self._document[index]
        self._open_pages += 1
        try:
            yield page
        finally:
            self._open_pages -= 1
            page.close()

    def describe(self, page: Any, text: Any, index: int, dpi: int) -> PageInfo:
        """The page's size in pixels. It follows from `dpi`, unless the letters or the paper have an extreme size."""
        unit = self._user_unit(index)
        short, long = sorted(page.get_size())
        letter_size = _letter_size(text)
        scale = dpi / 72 * unit
        if letter_size and letter_size * scale < _MIN_LETTER_PIXELS:
            scale = LETTER_PIXELS / letter_size
        elif not letter_size and long * scale < _MIN_SCAN_SIDE:
            scale = max(scale, min(_image_scale(page), 2 * _MIN_SCAN_SIDE / long))
        # A long strip keeps the width of an ordinary page.
        scale = min(scale, max(_LONGEST_SIDE / long, min(_STRIP_WIDTH / short, _LONGEST_STRIP / long)))
        width, height = (math.ceil(side * scale) for side in page.get_size())
        return PageInfo(width, height, max(round(scale * 72 / unit), 1), letter_pixels=letter_size * scale, scale=scale)

    def render(self, index: int, dpi: int) -> tuple[np.ndarray, PageInfo]:
        """RGB pixels as a viewer shows them. `rotations` has the direction of the text layer, if there is one."""
        with self.page(index) as page:
            text = page.get_textpage()
            page_info = self.describe(page, text, index, dpi)
            pixels = page.render(page_info.scale, rev_byteorder=True).to_numpy()[:, :, :3].copy()
            angles = Counter(round(raw.FPDFText_GetCharAngle(text, i) / (math.pi / 2)) for i in _some_letters(text))
            return pixels, replace(
                page_info,
                text=text.get_text_range(0, min(text.count_chars(), _MAX_CHARACTERS), errors="replace"),
                fields=tuple(self._form_fields(page)),
                missing_fonts=fonts_are_missing(page, text, pixels),
                rotations=tuple((angle + page.get_rotation() // 90) % 4 for angle, _ in angles.most_common(1)),
            )

    def render_box(self, index: int, box: Box, scale: float) -> np.ndarray:
        """RGB pixels of a part of the page, at `scale` or less."""
        with self.page(index) as page:
            width, height = page.get_size()
            left, top, right, bottom = np.multiply(box, (width, height, width, height))
            scale = min(scale, _LONGEST_CROP / max(right - left, bottom - top, 1e-9))
            # The margins are rounded up, so a pixel less keeps even a sliver from being empty.
            margins = np.maximum(np.array([left, height - bottom, width - right, top]) - 1 / scale, 0)
            return page.render(scale, crop=margins.tolist(), rev_byteorder=True).to_numpy()[:, :, :3].copy()

    def _user_unit(self, index: int) -> float:
        """How many points one of the page's units is. PDFium does not read /UserUnit, and pypdf does."""
        if not self._may_have_user_units:
            return 1
        import pypdf

        # PDFium opens files that pypdf does not. Their unit is then taken to be the usual one.
        try:
            if self._reader is None:
                self._reader = pypdf.PdfReader(io.BytesIO(self._data))
                if self._reader.is_encrypted:
                    self._reader.decrypt(self._password or "")
            unit = float(self._reader.pages[index].user_unit)
        except Exception:
            self._may_have_user_units = False
            return 1
        return unit if 0.01 <= unit <= 75_000 else 1

    def _open(self) -> Any:
        end = max(self._data.rfind(b"startxref"), self._data.rfind(b"%%EOF"))
        has_end_marker = end >= 0 and not _OBJECT_START.search(self._data, end)
        cut_off = BadRequest("the PDF is cut off: its end is missing.", "invalid_document")
        try:
            document = pdfium.PdfDocument(self._data, password=self._password)
        except pdfium.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_PASSWORD:
                problem = "the password is wrong" if self._password else "it needs a password"
                raise BadRequest(f"the PDF is locked, and {problem}.", "password_required") from None
            if not has_end_marker:
                raise cut_off from None
            raise BadRequest(f"the PDF is damaged, or has no pages: {error}", "invalid_document") from None
        # PDFium would show what it can find of a file that is cut off, as if that were all.
        if not has_end_marker and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise cut_off
        document.init_forms()
        return document

    def _form_fields(self, page: Any) -> Iterator[tuple[str, Box]]:
        """Yields the value and the box of each visible form field that is filled in."""
        form = self._document.formenv
        if not form:
            return
        for number in range(min(raw.FPDFPage_GetAnnotCount(page), _MAX_FORM_FIELDS)):
            field = raw.FPDFPage_GetAnnot(page, number)
            if value := field_value(form, field):
                rect = raw.FS_RECTF()
                raw.FPDFAnnot_GetRect(field, rect)
                box = _display_box(page, rect.left, rect.bottom, rect.right, rect.top)
                if box[0] < box[2] and box[1] < box[3]:
                    yield value, box
            raw.FPDFPage_CloseAnnot(field)


def _some_letters(text: Any) -> list[int]:
    """The indices of at most 200 evenly spaced letters."""
    count = text.count_chars()
    indices = range(0, count, count // 200 + 1)
    return [index for index in indices if chr(min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF)).isalnum()]


def _letter_size(text: Any) -> float:
    """The usual font size, in the page's units. Most letters are about seven tenths of it high."""
    boxes = [text.get_charbox(index) for index in _some_letters(text)[::4]]
    extents = [max(right - left, top - bottom) for left, bottom, right, top in boxes]
    return float(np.percentile(extents, 75)) / 0.7 if extents else 0.0


def _image_scale(page: Any) -> float:
    """The pixels for each of the page's units that its sharpest image has."""
    images = islice(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), 100)
    return max((max(image.get_px_size()) / max(page.get_size()) for image in images), default=0.0)


def _display_box(page: Any, left: float, bottom: float, right: float, top: float) -> Box:
    """From PDF coordinates to fractions of the page as it is displayed."""
    grid = 100_000  # PDFium maps to whole pixels, so it is given a very large page.
    x, y = ctypes.c_int(), ctypes.c_int()
    corners = []
    for point in ((left, bottom), (right, top)):
        raw.FPDF_PageToDevice(page, 0, 0, grid, grid, 0, *point, x, y)
        corners.append((x.value, y.value))
    (x0, x1), (y0, y1) = (sorted(min(max(value / grid, 0), 1) for value in axis) for axis in zip(*corners, strict=True))
    return x0, y0, x1, y1


def fonts_are_missing(page: Any, text: Any, pixels: np.ndarray) -> bool:
    """Whether most visible letters in fonts that the file does not embed were rendered as nothing."""
    blank = checked = 0
    for index in _some_letters(text):
        run = raw.FPDFText_GetTextObject(text, index)
        # PDFium brings its own fonts for Latin letters.
        if raw.FPDFText_GetUnicode(text, index) < 0x250 or not run:
            continue
        if raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(run)) == 1:
            continue
        if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        x0, y0, x1, y1 = _display_box(page, *text.get_charbox(index, loose=True))
        height, width = pixels.shape[:2]
        patch = pixels[round(y0 * height) : round(y1 * height), round(x0 * width) : round(x1 * width)]
        if patch.size:
            checked += 1
            if (patch == patch[0, 0]).all():
                blank += 1
    return blank > checked / 2


def serve(connection: Connection) -> None:
    documents: OrderedDict[object, Pdf] = OrderedDict()
    while True:
        key, call = connection.recv()
        try:
            if key not in documents:
                connection.send(None)
                documents[key] = Pdf(connection.recv_bytes(), connection.recv())
            documents.move_to_end(key)
            if len(documents) > _MAX_OPEN_DOCUMENTS:
                documents.popitem(last=False)
            connection.send(call.run(documents[key]))
        except BadRequest as error:
            connection.send(error)
        except (pdfium.PdfiumError, ValueError, MemoryError) as error:
            connection.send(BadRequest(f"the page cannot be drawn: {error}", "invalid_document"))


if __name__ == "__main__":
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    run_as_child(serve)
