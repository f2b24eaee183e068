"""A file in a pipeline: an argument, an input to a model, or a part of the result."""

import base64
import mimetypes
import re
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote, urlsplit


class File:
    """An image, a document, a recording or any other content. `name` is a file name, and may be empty.

    In JSON it is a URL or a data URL. A pipeline's arguments are fetched before its function starts.
    """

    def __init__(self, data: bytes, name: str = "") -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"a File holds bytes, not {type(data).__name__}. Use File.from_path or models.fetch")
        self.data = data
        self.name = name

    @classmethod
    def from_path(cls, path: str | PathLike[str]) -> Self:
        return cls(Path(path).read_bytes(), Path(path).name)

    @property
    def media_type(self) -> str:
        """It follows from the content, and not from the name."""
        import filetype

        return str(filetype.guess_mime(self.data) or "application/octet-stream")

    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def __repr__(self) -> str:
        return f"File({self.name!r}, {len(self.data):,} bytes)"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        url = core_schema.str_schema(min_length=1)
        named = core_schema.typed_dict_schema(
            {
                "url": core_schema.typed_dict_field(url),
                "name": core_schema.typed_dict_field(core_schema.str_schema(), required=False),
            },
            extra_behavior="forbid",
        )
        return core_schema.no_info_plain_validator_function(
            _validated,
            json_schema_input_schema=core_schema.union_schema([url, named]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                File.data_url, return_schema=core_schema.str_schema(), when_used="json"
            ),
        )


class UnfetchedFile(File):
    """A file that an argument names by its URL. Its `data` is filled in before the function sees it."""

    def __init__(self, url: str, name: str = "") -> None:
        super().__init__(b"", name or name_in_url(url))
        self.url = url


def name_in_url(url: str) -> str:
    """A data URL has no name, but its media type may give a suffix, which tells a CSV file from other text."""
    if data := re.match(r"(?i)\s*data:([^;,]{0,200})", url):
        suffix = mimetypes.guess_extension(data[1].strip())
        return f"file{suffix}" if suffix else ""
    return PurePosixPath(unquote(urlsplit(url.strip()).path)).name


def _validated(value: Any) -> File:
    if isinstance(value, File):
        return value
    if isinstance(value, str):
        value = {"url": value}
    is_named_url = isinstance(value, dict) and value.get("url") and value.keys() <= {"url", "name"}
    if not (is_named_url and all(isinstance(each, str) for each in value.values())):
        raise ValueError('a file is a URL, a data URL, or an object such as {"url": "data:...", "name": "a.csv"}')
    return UnfetchedFile(**value)
