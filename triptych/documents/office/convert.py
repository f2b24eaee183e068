"""Converts an Office or web file to pages. This runs in a child process, which limits its time and memory."""

import io

from docling.exceptions import DocumentLoadError
from docling.utils.text_decoding import decode_text

from triptych.documents.office.archive import check_archive
from triptych.documents.office.delimited import read_csv
from triptych.documents.office.formats import FileType
from triptych.documents.office.sheets import read_xlsx
from triptych.documents.office.slides import read_pptx
from triptych.documents.office.web import declared_charset, read_html, read_markdown
from triptych.documents.office.word import read_docx
from triptych.errors import BadRequest
from triptych.settings import Limits
from triptych.text.page import Page

_ARCHIVE_READERS = {"docx": read_docx, "pptx": read_pptx, "xlsx": read_xlsx}


def convert(data: bytes, file_type: FileType, limits: Limits) -> list[Page]:
    if not data:
        raise BadRequest("the file is empty.", "invalid_document")
    try:
        match file_type.format:
            case "office":
                return _ARCHIVE_READERS[check_archive(data, limits)](data, limits)
            case "html":
                return read_html(_text(data, file_type.charset or declared_charset(data)), limits)
            case "markdown":
                return read_markdown(_text(data, file_type.charset), limits)
            case "csv":
                return read_csv(_text(data, file_type.charset))
    except (BadRequest, MemoryError):
        raise
    except RecursionError:
        raise BadRequest("the file's elements are nested too deeply to be read.", "invalid_document") from None
    except Exception as error:  # The readers raise many kinds.
        cause = _first_cause(error)
        if isinstance(cause, MemoryError):
            raise cause from None
        raise BadRequest(
            f"the file is damaged: {str(cause)[:200] or type(cause).__name__}", "invalid_document"
        ) from None


def _text(data: bytes, charset: str | None) -> str:
    try:
        text = decode_text(io.BytesIO(data), charset)
    except DocumentLoadError:
        expected = charset or "UTF-8, Windows-1252, or UTF-16 with a byte order mark"
        raise BadRequest(f"the file is not text in {expected}. Save it as UTF-8.", "invalid_document") from None
    if "\0" in text:
        raise BadRequest("the file has NUL characters, so it is not plain text. Save it as UTF-8.", "invalid_document")
    return text


def _first_cause(error: BaseException) -> BaseException:
    """docling wraps a reader's error in one that says only that the file could not be loaded."""
    return _first_cause(error.__cause__) if error.__cause__ else error
