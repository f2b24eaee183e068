"""Adds the invisible text to a PDF's pages. Their own content, and the rest of the file, are copied as they are."""

import io
import secrets
from collections.abc import Sequence

from pypdf import PageObject, PdfWriter
from pypdf.constants import UserAccessPermissions
from pypdf.generic import DictionaryObject, IndirectObject

from triptych.documents.searchable.font import add_glyphs, page_font
from triptych.documents.searchable.objects import add_object, add_stream, dictionary
from triptych.documents.searchable.overlay import Overlay
from triptych.errors import BadRequest
from triptych.media.pages.pdfium import Pdf


def add_overlays(data: bytes, password: str | None, overlays: Sequence[Overlay]) -> bytes:
    """An encrypted file's copy opens with the same password, and has the same permissions."""
    copy, permissions = Pdf(data, password).unlocked_copy()
    file = io.BytesIO()
    try:
        writer = PdfWriter(clone_from=copy, keep_initial_header=True)
        glyphs = add_glyphs(writer)
        for overlay in overlays:
            _add_overlay(writer, writer.pages[overlay.index], overlay, glyphs)
        if permissions is not None:
            # The owner's password is not known, and whoever opens the copy must not gain the owner's rights.
            flags = UserAccessPermissions(permissions)
            writer.encrypt(password or "", secrets.token_hex(), permissions_flag=flags, algorithm="AES-256")
        writer.write(file)
    except MemoryError:
        raise
    except Exception as error:  # pypdf raises many kinds.
        raise BadRequest(f"the PDF is too damaged to be copied: {error}", "invalid_document") from None
    return file.getvalue()


def _add_overlay(writer: PdfWriter, page: PageObject, overlay: Overlay, glyphs: IndirectObject) -> None:
    # Pages may share their resources, so this one gets a copy.
    resources = _copied(page, "/Resources")
    fonts = _copied(resources, "/Font")
    name = "Invisible"
    while f"/{name}" in fonts:
        name += "_"
    fonts.update(dictionary(**{name: add_object(writer, page_font(writer, glyphs, overlay.characters))}))
    resources.update(dictionary(Font=fonts))
    # The text comes first, so that nothing that the page leaves set, such as a scale or a clip, applies to it.
    contents = [
        add_stream(writer, f"q BT /{name} 1 Tf ET\n".encode()),
        add_stream(writer, overlay.content, Filter="/FlateDecode"),
        add_stream(writer, b"\nQ\n"),
    ]
    if "/Contents" in page:
        own = page["/Contents"]
        contents += own if isinstance(own, list) else [page.raw_get("/Contents")]
    page.update(dictionary(Resources=resources, Contents=contents))


def _copied(parent: DictionaryObject, key: str) -> DictionaryObject:
    value = parent[key] if key in parent else None  # noqa: SIM401 (only indexing follows a reference)
    return DictionaryObject(value.items() if isinstance(value, dict) else ())
