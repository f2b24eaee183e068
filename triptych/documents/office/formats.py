"""Tells an Office or web file from a PDF or an image: by its signature if it has one, and otherwise by its name."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

import filetype

from triptych.types import Document

# `office` is any of Word's, PowerPoint's and Excel's formats, old or new. Which one shows when the file is opened.
Format = Literal["office", "html", "markdown", "csv"]

_BY_SUFFIX: dict[str, Format] = {
    ".docx": "office", ".pptx": "office", ".xlsx": "office", ".xlsm": "office", ".html": "html", ".htm": "html",
    ".xhtml": "html", ".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".tsv": "csv",
}  # fmt: skip
_BY_MEDIA_TYPE: dict[str, Format] = {
    "text/html": "html", "application/xhtml+xml": "html", "text/markdown": "markdown", "text/x-markdown": "markdown",
    "text/csv": "csv", "application/csv": "csv", "text/tab-separated-values": "csv",
}  # fmt: skip
SUFFIXES = tuple(_BY_SUFFIX)
LEGACY_SUFFIXES = (".doc", ".ppt", ".xls", ".xlsb", ".odt", ".odp", ".ods", ".rtf")

ZIP_SIGNATURE = b"PK\x03\x04"
# Microsoft's compound file, which holds the formats from before 2007, and any encrypted file.
COMPOUND_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
RTF_SIGNATURE = b"{\\rtf"
_HTML_START = re.compile(rb"(?is)\W{0,3}?\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)*+<(?:!doctype\s+html|html[\s>])")
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class FileType:
    """`charset` is that of the file's media type."""

    format: Format
    charset: str | None = None


def name_of(url: str, given: str = "") -> str:
    """A URL's value for `Document.name`: a data: URL's media type, or any other's last part.

    The name that the user has `given` replaces it if it has a known suffix, unless the media type names the format.
    """
    if data := re.match(r"(?i)\s*data:([^,]{0,200})", url):
        own = data[1].removesuffix(";base64")
    else:
        own = unquote(re.split("[?#]", url.strip(), maxsplit=1)[0].rpartition("/")[2])
    is_text_type = own.lower().partition(";")[0].strip() in _BY_MEDIA_TYPE
    if given.lower().endswith((*SUFFIXES, *LEGACY_SUFFIXES, ".pdf")) and not is_text_type:
        return given
    return own


def is_office(document: Document) -> bool:
    """It is also true of the old and the encrypted Office files, which are then refused with their cause."""
    return file_type(document) is not None


def file_type(document: Document) -> FileType | None:
    head = bytes(document.data[:_HEAD_BYTES])
    if head.startswith((ZIP_SIGNATURE, COMPOUND_SIGNATURE, RTF_SIGNATURE)):
        return FileType("office")
    # A PDF may come after other bytes, even after HTML.
    is_pdf = head.startswith(b"%PDF-") or b"\nstartxref" in bytes(document.data[-_HEAD_BYTES:]).replace(b"\r", b"\n")
    # Some images' signatures are plain letters, as in a CSV file that begins with BMI.
    is_image = b"\0" in head and filetype.is_image(head)
    name = document.name.lower()
    media_type = name.partition(";")[0].strip()
    # HTML in a PDF's place is a server's error or sign-in page.
    if is_pdf or is_image or media_type.endswith((".pdf", "/pdf")):
        return None
    found = _BY_MEDIA_TYPE.get(media_type) or _BY_SUFFIX.get(name[name.rfind(".") :])
    # Without its zero bytes, the markup of a UTF-16 file is ASCII.
    if _HTML_START.match(head.replace(b"\0", b"")):
        found = "html"
    if not found and name.endswith(LEGACY_SUFFIXES):
        found = "office"
    charset = re.search(r';\s*charset="?([\w-]+)', name)
    return FileType(found, charset[1] if charset else None) if found else None
