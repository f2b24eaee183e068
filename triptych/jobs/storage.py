"""Files by their URI, which is an absolute path or starts with s3://."""

import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

from pyarrow import NativeFile
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

S3 = "s3://"


def to_uri(place: str) -> str:
    # Links are not resolved, so that a row's source is the path that its user knows.
    return place.rstrip("/") if place.startswith(S3) else os.path.abspath(Path(place).expanduser())  # noqa: PTH100


def locate(uri: str) -> tuple[FileSystem, str]:
    if not uri.startswith(S3):
        return LocalFileSystem(), uri
    path = uri.removeprefix(S3)
    return _bucket(path.partition("/")[0]), path


@cache
def _bucket(name: str) -> FileSystem:
    """Only `from_uri` finds a bucket's region, and reads AWS_ENDPOINT_URL."""
    return FileSystem.from_uri(S3 + name)[0]


def stat(uri: str) -> FileInfo:
    system, path = locate(uri)
    return system.get_file_info(path)


def files_under(uri: str, recursive: bool = True) -> dict[str, FileInfo]:
    """By their paths below `uri`, in order. A folder that is missing has none."""
    system, path = locate(uri)
    found = system.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive))
    return dict(sorted((i.path[len(path) :].lstrip("/"), i) for i in found if i.type == FileType.File))


def open_file(uri: str) -> NativeFile:
    system, path = locate(uri)
    return system.open_input_file(path)


def read(uri: str) -> bytes:
    with open_file(uri) as file:
        return bytes(file.read())


def write(uri: str, data: bytes, scratch: str, durable: bool = True) -> None:
    """A reader sees the old file or the whole new one. `scratch` is a folder on the same disk."""
    if uri.startswith(S3):
        system, path = locate(uri)
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(data)
        return
    draft, target = Path(scratch, secrets.token_hex(8)), Path(uri)
    for folder in (draft.parent, target.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with draft.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(target)


def delete(uri: str) -> None:
    system, path = locate(uri)
    with suppress(FileNotFoundError):
        system.delete_file(path)
