"""Short ways to make pypdf's objects from Python's."""

from typing import Any

from pypdf import PdfWriter
from pypdf.generic import (
    ArrayObject,
    DictionaryObject,
    IndirectObject,
    NameObject,
    NumberObject,
    PdfObject,
    StreamObject,
    TextStringObject,
)


def dictionary(**entries: Any) -> DictionaryObject:
    """A string that begins with a slash is a name."""
    return DictionaryObject({NameObject(f"/{key}"): _pdf_object(value) for key, value in entries.items()})


def add_object(writer: PdfWriter, value: PdfObject) -> IndirectObject:
    """pypdf has no public method for this."""
    return writer._add_object(value)


def add_stream(writer: PdfWriter, data: bytes, **entries: Any) -> IndirectObject:
    """`data` is already encoded with the `Filter` among the entries, if there is one."""
    stream = StreamObject()
    stream.set_data(data)
    stream.update(dictionary(**entries))
    return add_object(writer, stream)


def _pdf_object(value: Any) -> PdfObject:
    if isinstance(value, PdfObject):
        return value
    if isinstance(value, list):
        return ArrayObject(map(_pdf_object, value))
    if isinstance(value, str):
        return NameObject(value) if value.startswith("/") else TextStringObject(value)
    return NumberObject(value)
