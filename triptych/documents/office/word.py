"""A DOCX file as one page."""

import copy
from collections.abc import Iterator
from typing import Any

from docling.backend.msword_backend import MsWordDocumentBackend
from docling.datamodel.backend_options import MsWordBackendOptions
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import OxmlElement, parse_xml
from docx.oxml.ns import qn
from lxml import etree

from triptych.documents.office.backends import archive_options, open_backend
from triptych.documents.office.blocks import BlockReader
from triptych.documents.office.formulas import extend_office_math
from triptych.documents.office.pages import flowing_page
from triptych.settings import Limits
from triptych.text.page import Page

_NOTE_PARTS = {RELATIONSHIP_TYPE.FOOTNOTES: "footnote", RELATIONSHIP_TYPE.ENDNOTES: "endnote"}
_MAX_BASE_STYLES = 20


def read_docx(data: bytes, limits: Limits) -> list[Page]:
    backend = open_backend(MsWordDocumentBackend, MsWordBackendOptions(**archive_options(limits)), data, "docx")
    extend_office_math()
    _unwrap(backend.docx_obj.element)
    _inherit_outline_levels(backend.docx_obj)
    _number_notes(backend.docx_obj)
    document = backend.convert()
    return [flowing_page(0, BlockReader(document, limits, _captions(backend.docx_obj)).read(document.body))]


def _unwrap(root: Any) -> None:
    """docling skips the text inside these: tracked moves, tracked changes of a formula, ruby and marks of direction."""
    for ruby in list(root.iter(qn("w:ruby"))):
        run = ruby.getparent()
        # Its base is the text. The reading aid above that is left out.
        for base in reversed(ruby.findall(f"{qn('w:rubyBase')}/*")):
            run.addnext(base)
        run.remove(ruby)
    for formula in root.iter(qn("m:oMath")):
        etree.strip_tags(formula, qn("w:ins"))
    etree.strip_tags(root, *map(qn, ("w:moveTo", "w:dir", "w:bdo", "w:customXml")))


def _lineage(style: Any) -> Iterator[Any]:
    """The style, and then those that it is based on. In a damaged file they may form a circle."""
    for _ in range(_MAX_BASE_STYLES):
        if style is None:
            return
        yield style
        style = style.base_style


def _captions(docx: Any) -> Iterator[str]:
    """The style's name is `caption` in every language. LibreOffice's Figure and Table styles are based on it."""
    styles = docx.styles.element.xpath("w:style[@w:type='paragraph']")
    ids = {
        style.styleId for style in styles if any(str(base.name_val).lower() == "caption" for base in _lineage(style))
    }
    for paragraph in docx.element.body.iter(qn("w:p")):
        if paragraph.style in ids:
            yield "".join(text.text or "" for text in paragraph.iter(qn("w:t")))


def _inherit_outline_levels(docx: Any) -> None:
    """A style that is based on a heading's has that heading's level. docling looks only at the style's own."""
    for style in docx.styles.element.xpath("w:style[@w:type='paragraph']"):
        for base in _lineage(style):
            if levels := base.xpath("w:pPr/w:outlineLvl"):
                if base is not style:
                    style.get_or_add_pPr().append(copy.copy(levels[0]))
                break


def _number_notes(docx: Any) -> None:
    """Writes [1], [2] and so on where the text refers to a footnote or an endnote, and before that note.

    Word numbers notes as it displays them, so the file has no such text, and docling would not tie them together.
    """
    kinds = {qn(f"w:{kind}Reference"): kind for kind in _NOTE_PARTS.values()}
    numbers: dict[tuple[str, str], int] = {}
    for reference in list(docx.element.body.iter(*kinds)):
        number = numbers.setdefault((kinds[reference.tag], reference.get(qn("w:id"))), len(numbers) + 1)
        # LibreOffice puts a reference that follows a link inside that link.
        around = next(reference.iterancestors(qn("w:hyperlink")), reference.getparent())
        around.addnext(_run(f"[{number}]"))
    for relationship in docx.part.rels.values():
        if kind := _NOTE_PARTS.get(relationship.reltype):
            notes = parse_xml(relationship.target_part.blob)
            _unwrap(notes)
            for note in notes.iter(qn(f"w:{kind}")):
                first_run = next(note.iter(qn("w:r")), None)
                if first_run is not None and (key := (kind, note.get(qn("w:id")))) in numbers:
                    first_run.addprevious(_run(f"[{numbers[key]}] "))
            relationship.target_part._blob = etree.tostring(notes)


def _run(text: str) -> Any:
    run = OxmlElement("w:r")
    run.text = text
    return run
