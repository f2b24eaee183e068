"""The entries of a PDF's form."""

import ctypes
from typing import Any

import pypdfium2.raw as raw

_MAX_CHARACTERS = 50_000


def field_value(form: Any, field: Any) -> str:
    """The text that a text field or a combo box shows. It is empty for a hidden field, a password, and other kinds."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    hidden = raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
    secret = raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    if kind not in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX) or hidden or secret:
        return ""
    buffer = ctypes.create_string_buffer(raw.FPDFAnnot_GetFormFieldValue(form, field, None, 0))
    raw.FPDFAnnot_GetFormFieldValue(form, field, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace")[:_MAX_CHARACTERS].strip()
