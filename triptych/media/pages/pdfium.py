"""The process that reads PDFs. PDFium is not thread-safe, and a bad file can crash or stall it.

It answers each (key, method, arguments) with a result or an error. If it lacks that document, it answers None first,
and is sent the file and its password.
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
_MOST_LETTERS, _MOST_FIELDS, _OPEN_DOCUMENTS, _MOST_MEMORY = 50_000, 1000, 4, 4 * 2**30
# PDFium keeps the fonts and images of every page that it has drawn, until the document is closed.
_PAGES_BEFORE_REOPENING = 32
_OBJECT_START = re.compile(rb"\d\s+obj\b")


class Pdf:
    def __init__(self, data: bytes, password: str | None) -> None:
        # PDFium looks for the header only in the first 1,024 bytes.
        self._data = data[data.index(b"%PDF-") :]
        self._password = password
        self._drawn = 0
        self._document = self._open()

    def count(self) -> int:
        return len(self._document)

    def render(self, index: int, dpi: int) -> tuple[np.ndarray, PageInfo]:
        """RGB pixels as a viewer shows them. `rotations` has the direction of the text layer, if there is one."""
        self._drawn += 1
        if self._drawn % _PAGES_BEFORE_REOPENING == 0:
            self._document.close()
            self._document = self._open()
        page = self._document[index]
        try:
            scale = min(dpi / 72, _LONGEST_SIDE / max(page.get_size()))
            pixels = page.render(scale, rev_byteorder=True).to_numpy()[:, :, :3].copy()
            text = page.get_textpage()
            letters = [
                i for i in _spread(text.count_chars()) if chr(min(raw.FPDFText_GetUnicode(text, i), 0x10FFFF)).isalnum()
            ]
            angles = Counter(round(raw.FPDFText_GetCharAngle(text, i) / (math.pi / 2)) for i in letters)
            return pixels, PageInfo(
                width=pixels.shape[1],
                height=len(pixels),
                dpi=max(round(scale * 72), 1),
                text=text.get_text_range(0, min(text.count_chars(), _MOST_LETTERS), errors="replace"),
                fields=tuple(self._fields(page)),
                missing_fonts=_fonts_are_missing(page, text, letters, pixels),
                rotations=tuple((angle + page.get_rotation() // 90) % 4 for angle, _ in angles.most_common(1)),
            )
        finally:
            page.close()

    def _open(self) -> Any:
        end = max(self._data.rfind(b"startxref"), self._data.rfind(b"%%EOF"))
        ends_well = end >= 0 and not _OBJECT_START.search(self._data, end)
        cut_off = BadRequest("the PDF is cut off: its end is missing.", "invalid_document")
        try:
            document = pdfium.PdfDocument(self._data, password=self._password)
        except pdfium.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_PASSWORD:
                problem = "the password is wrong" if self._password else "it needs a password"
                raise BadRequest(f"the PDF is locked, and {problem}.", "password_required") from None
            raise (
                BadRequest(f"the PDF is damaged, or has no pages: {error}", "invalid_document")
                if ends_well
                else cut_off
            ) from None
        # PDFium would show what it can find of a file that is cut off, as if that were all.
        if not ends_well and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise cut_off
        document.init_forms()
        return document

    def _fields(self, page: Any) -> Iterator[tuple[str, Box]]:
        """What has been entered in the fields that a viewer shows."""
        form = self._document.formenv
        for number in range(min(raw.FPDFPage_GetAnnotCount(page), _MOST_FIELDS) if form else 0):
            field, rect = raw.FPDFPage_GetAnnot(page, number), raw.FS_RECTF()
            kind = raw.FPDFAnnot_GetFormFieldType(form, field)
            hidden = raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
            secret = raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
            if kind in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX) and not hidden and not secret:
                buffer = ctypes.create_string_buffer(raw.FPDFAnnot_GetFormFieldValue(form, field, None, 0))
                raw.FPDFAnnot_GetFormFieldValue(
                    form, field, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer)
                )
                value = buffer.raw[:-2].decode("utf-16-le", "replace")[:_MOST_LETTERS].strip()
                raw.FPDFAnnot_GetRect(field, rect)
                box = _displayed(page, rect.left, rect.bottom, rect.right, rect.top)
                if value and box[0] < box[2] and box[1] < box[3]:
                    yield value, box
            raw.FPDFPage_CloseAnnot(field)


def _spread(count: int) -> range:
    """Up to about 200 places, evenly."""
    return range(0, count, count // 200 + 1)


def _displayed(page: Any, left: float, bottom: float, right: float, top: float) -> Box:
    corners, x, y, grid = [], ctypes.c_int(), ctypes.c_int(), 100_000
    for point in ((left, bottom), (right, top)):
        raw.FPDF_PageToDevice(page, 0, 0, grid, grid, 0, *point, x, y)
        corners.append((x.value, y.value))
    (x0, x1), (y0, y1) = (sorted(min(max(value / grid, 0), 1) for value in axis) for axis in zip(*corners, strict=True))
    return x0, y0, x1, y1


def _fonts_are_missing(page: Any, text: Any, letters: list[int], pixels: np.ndarray) -> bool:
    """Whether visible letters, in fonts that the file does not carry, have left no mark."""
    unmarked = checked = 0
    for index in letters:
        run = raw.FPDFText_GetTextObject(text, index)
        # PDFium brings its own fonts for Latin letters.
        if raw.FPDFText_GetUnicode(text, index) < 0x250 or not run:
            continue
        if raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(run)) == 1:
            continue
        if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        x0, y0, x1, y1 = _displayed(page, *text.get_charbox(index, loose=True))
        height, width = pixels.shape[:2]
        patch = pixels[round(y0 * height) : round(y1 * height), round(x0 * width) : round(x1 * width)]
        checked += bool(patch.size)
        unmarked += bool(patch.size and (patch == patch[0, 0]).all())
    return unmarked > checked / 2


def serve(connection: Connection) -> None:
    documents: OrderedDict[object, Pdf] = OrderedDict()
    while True:
        key, method, arguments = connection.recv()
        try:
            if key not in documents:
                connection.send(None)
                documents[key] = Pdf(connection.recv_bytes(), connection.recv())
            documents.move_to_end(key)
            if len(documents) > _OPEN_DOCUMENTS:
                documents.popitem(last=False)
            connection.send(getattr(documents[key], method)(*arguments))
        except BadRequest as error:
            connection.send(error)
        except (pdfium.PdfiumError, ValueError, MemoryError) as error:
            connection.send(BadRequest(f"the page cannot be drawn: {error}", "invalid_document"))


if __name__ == "__main__":
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        sys.exit()
