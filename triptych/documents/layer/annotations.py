"""What a page's annotations add to its text: links, a form's entries, and stamps and notes that are drawn on it."""

import ctypes
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import pypdfium2.raw as raw

from triptych.documents.layer.geometry import Frame, Rect
from triptych.media.pages.forms import field_value

_MAX_ANNOTATIONS = 2000
_DRAWN = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_INK)
_TICKED = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)


@dataclass
class Annotations:
    links: list[tuple[str, Rect]] = field(default_factory=list)
    entries: list[tuple[str, Rect]] = field(default_factory=list)
    drawings: list[Rect] = field(default_factory=list)


def read_annotations(page: Any, frame: Frame) -> Annotations:
    found = Annotations()
    form = page.formenv
    for index in range(min(raw.FPDFPage_GetAnnotCount(page.raw), _MAX_ANNOTATIONS)):
        annotation = raw.FPDFPage_GetAnnot(page.raw, index)
        corners = raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, corners)
        rect = frame.rect(corners.left, corners.bottom, corners.right, corners.top).clipped(frame.page)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        hidden = raw.FPDFAnnot_GetFlags(annotation) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        if hidden or not rect.area:
            pass
        elif subtype == raw.FPDF_ANNOT_LINK:
            if url := _url(page.pdf, annotation):
                found.links += [(url, each) for each in _quads(annotation, frame) or [rect]]
        elif subtype in _DRAWN:
            found.drawings.append(rect)
        elif form and raw.FPDFAnnot_GetFormFieldType(form, annotation) in _TICKED:
            found.entries.append(("[x]" if raw.FPDFAnnot_IsChecked(form, annotation) else "[ ]", rect))
        elif form and (value := field_value(form, annotation)):
            found.entries.append((" ".join(value.split()), rect))
        raw.FPDFPage_CloseAnnot(annotation)
    return found


def _url(document: Any, annotation: Any) -> str:
    """It is safe between a Markdown link's brackets. A link that would run a script or open a file is left out."""
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
    if not action or raw.FPDFAction_GetType(action) != raw.PDFACTION_URI:
        return ""
    buffer = ctypes.create_string_buffer(4096)
    raw.FPDFAction_GetURIPath(document.raw, action, buffer, len(buffer))
    url = quote(buffer.value.strip(), safe="%/:?#@!&+,;=~")
    return url if re.match(r"(?i)(https?|ftp)://|mailto:|tel:", url) else ""


def _quads(annotation: Any, frame: Frame) -> list[Rect]:
    """A link that runs over several lines may have a box for each."""
    quad = raw.FS_QUADPOINTSF()
    rects = []
    for index in range(min(raw.FPDFAnnot_CountAttachmentPoints(annotation), 20)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        xs = (quad.x1, quad.x2, quad.x3, quad.x4)
        ys = (quad.y1, quad.y2, quad.y3, quad.y4)
        rects.append(frame.rect(min(xs), min(ys), max(xs), max(ys)))
    return rects
