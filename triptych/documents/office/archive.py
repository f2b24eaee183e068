"""Finds which Office format a file has, and refuses one that cannot or must not be opened."""

import io
import re
import zipfile

from triptych.documents.office.formats import COMPOUND_SIGNATURE, RTF_SIGNATURE, ZIP_SIGNATURE
from triptych.errors import BadRequest
from triptych.settings import Limits

MAX_MEMBERS = 50_000

_MAIN_PARTS = {"docx": r"word/document\d*\.xml", "pptx": r"ppt/presentation\.xml", "xlsx": r"xl/workbook\.xml"}
# By the name of a stream in a compound file: the format, and the one to save it in.
_OLD_FORMATS = {
    "PowerPoint Document": ("an old PowerPoint file (.ppt)", ".pptx"),
    "WordDocument": ("an old Word file (.doc)", ".docx"),
    "Workbook": ("an old Excel file (.xls)", ".xlsx"),
}
# By the end of the media type.
_OPEN_DOCUMENT_FORMATS = {
    b"text": ("an OpenDocument text (.odt)", ".docx"),
    b"presentation": ("an OpenDocument presentation (.odp)", ".pptx"),
    b"spreadsheet": ("an OpenDocument spreadsheet (.ods)", ".xlsx"),
}


def check_archive(data: bytes, limits: Limits) -> str:
    """Returns docx, pptx or xlsx. It reads only the archive's directory, whose sizes zipfile never unpacks past."""
    if data.startswith(COMPOUND_SIGNATURE):
        raise _compound_file_error(data)
    if data.startswith(RTF_SIGNATURE):
        raise _unsupported("in Rich Text Format (.rtf)", ".docx")
    if not data.startswith(ZIP_SIGNATURE):
        raise BadRequest("the file has an Office file's name, but its content is something else.", "invalid_document")
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except zipfile.BadZipFile:
        raise BadRequest("the file is damaged or cut off: its ZIP directory is missing.", "invalid_document") from None
    size = sum(member.file_size for member in members)
    if size > limits.max_unpacked_bytes:
        limit = f"{limits.max_unpacked_bytes:,} (limits.max_unpacked_bytes)"
        raise BadRequest(f"the file unpacks to {size:,} bytes, which is over the limit of {limit}.", "file_too_large")
    if len(members) > MAX_MEMBERS:
        raise BadRequest(f"the file has more than {MAX_MEMBERS:,} parts, which is the limit.", "file_too_large")
    if any(member.flag_bits & 1 for member in members):
        raise _encrypted()
    names = [member.filename for member in members]
    for name, main_part in _MAIN_PARTS.items():
        if any(re.fullmatch(main_part, each) for each in names):
            return name
    if "xl/workbook.bin" in names:
        raise _unsupported("a binary Excel file (.xlsb)", ".xlsx")
    # An OpenDocument file begins with its media type, which is not compressed.
    for ending, description in _OPEN_DOCUMENT_FORMATS.items():
        if b"vnd.oasis.opendocument." + ending in data[:128]:
            raise _unsupported(*description)
    raise BadRequest("the file is a ZIP archive, but not a DOCX, PPTX or XLSX file.", "unsupported_document")


def _compound_file_error(data: bytes) -> BadRequest:
    def has_stream(name: str) -> bool:
        return f"{name}\0".encode("utf-16-le") in data

    if has_stream("EncryptedPackage"):
        return _encrypted()
    for stream, description in _OLD_FORMATS.items():
        if has_stream(stream):
            return _unsupported(*description)
    return _unsupported("in an old Microsoft Office format", ".docx, .pptx, .xlsx")


def _encrypted() -> BadRequest:
    return BadRequest("the file is encrypted. Save a copy without a password.", "unsupported_document")


def _unsupported(description: str, suffix: str) -> BadRequest:
    return BadRequest(f"the file is {description}. Save it as {suffix} or PDF.", "unsupported_document")
