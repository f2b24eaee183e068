"""The process that reads PDFs. PDFium is not thread-safe, and a bad file can crash or stall it.

It receives a document's key and a `PdfCall`, and answers with a result or an error. If it does not have that document
open, it first answers None, and is then sent the file and its password.
"""

import ctypes
import math
import re
import resource
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from triptych.errors import BadRequest
from triptych.types import Box, PageInfo

# No parser looks at more pixels, so a poster is rendered at a lower resolution.
_LONGEST_SIDE = 2560
_MAX_CHARACTERS = 50_000
_MAX_FORM_FIELDS = 1000
_MAX_OPEN_DOCUMENTS = 4
_MAX_MEMORY_BYTES = 4 * 2**30
# PDFium keeps the fonts and images of every page that it has rendered, until the document is closed.
_PAGES_BEFORE_REOPENING = 32
_OBJECT_START = re.compile(rb"\d\s+obj\b")


class Pdf:
    def __init__(self, data: bytes, password: str | None) -> None:
        # PDFium looks for the header only in the first 1,024 bytes.
        self._data = data[data.index(b"%PDF-") :]
        self._password = password
        self._pages_rendered = 0
        self._document = self._open()

    def count(self) -> int:
        return len(self._document)

    def render(self, index: int, dpi: int) -> tuple[np.ndarray, PageInfo]:
        """RGB pixels as a viewer shows them. `rotations` has the direction of the text layer, if there is one."""
        self._pages_rendered += 1
        if self._pages_rendered % _PAGES_BEFORE_REOPENING == 0:
            self._document.close()
            self._document = self._open()
        page = self._document[index]
        try:
            scale = min(dpi / 72, _LONGEST_SIDE / max(page.get_size()))
            pixels = page.render(scale, rev_byteorder=True).to_numpy()[:, :, :3].copy()
            text = page.get_textpage()
            letters = [index for index in _sample_indices(text.count_chars()) if _is_letter(text, index)]
            angles = Counter(round(raw.FPDFText_GetCharAngle(text, i) / (math.pi / 2)) for i in letters)
            return pixels, PageInfo(
                width=pixels.shape[1],
                height=len(pixels),
                dpi=max(round(scale * 72), 1),
                text=text.get_text_range(0, min(text.count_chars(), _MAX_CHARACTERS), errors="replace"),
                fields=tuple(self._form_fields(page)),
                missing_fonts=_fonts_are_missing(page, text, letters, pixels),
                rotations=tuple((angle + page.get_rotation() // 90) % 4 for angle, _ in angles.most_common(1)),
            )
        finally:
            page.close()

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
            kind = raw.FPDFAnnot_GetFormFieldType(form, field)
            hidden = raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
            secret = raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
            if kind in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX) and not hidden and not secret:
                buffer = ctypes.create_string_buffer(raw.FPDFAnnot_GetFormFieldValue(form, field, None, 0))
                raw.FPDFAnnot_GetFormFieldValue(
                    form, field, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer)
                )
                value = buffer.raw[:-2].decode("utf-16-le", "replace")[:_MAX_CHARACTERS].strip()
                rect = raw.FS_RECTF()
                raw.FPDFAnnot_GetRect(field, rect)
                box = _display_box(page, rect.left, rect.bottom, rect.right, rect.top)
                if value and box[0] < box[2] and box[1] < box[3]:
                    yield value, box
            raw.FPDFPage_CloseAnnot(field)


def _is_letter(text: Any, index: int) -> bool:
    return chr(min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF)).isalnum()


def _sample_indices(count: int) -> range:
    """At most 200 evenly spaced indices."""
    return range(0, count, count // 200 + 1)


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


def _fonts_are_missing(page: Any, text: Any, letters: list[int], pixels: np.ndarray) -> bool:
    """Whether most visible letters in fonts that the file does not embed were rendered as nothing."""
    blank = checked = 0
    for index in letters:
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
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        sys.exit()
