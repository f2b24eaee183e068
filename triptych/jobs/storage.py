"""Files by their URI, which is an absolute path or starts with s3://."""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from pyarrow import NativeFile
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

S3 = "s3://"
# In place of a version: for a file that is not there, and for a folder that may not be read.
MISSING, CLOSED = "missing", "closed"


def to_uri(place: str) -> str:
    # Links are not resolved, so that a row's source is the path that its user knows.
    return place.rstrip("/") if place.startswith(S3) else os.path.abspath(os.path.expanduser(place))  # noqa: PTH100, PTH111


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


def version(info: FileInfo) -> str:
    return f"{info.size}-{info.mtime_ns}" if info.type == FileType.File else MISSING


def files_under(uri: str, recursive: bool = True) -> dict[str, str]:
    """Each file's version, by its path below `uri`, in order. A folder that is missing has none."""
    if not uri.startswith(S3):
        return dict(sorted(_walk(uri, "", recursive, set())))
    system, path = locate(uri)
    found = system.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive))
    return dict(sorted((i.path[len(path) :].lstrip("/"), version(i)) for i in found if i.type == FileType.File))


def _walk(folder: str, prefix: str, recursive: bool, above: set[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """pyarrow's own listing follows links in circles, and gives up at one odd name."""
    try:
        own, entries = Path(folder).stat(), list(os.scandir(folder))
    except FileNotFoundError:
        return
    except PermissionError:
        if not prefix:
            raise
        yield prefix.rstrip("/"), CLOSED
        return
    for entry in entries if (own.st_dev, own.st_ino) not in above else ():
        try:
            facts = entry.stat()
        except OSError:
            yield prefix + entry.name, MISSING
            continue
        if S_ISREG(facts.st_mode):
            yield prefix + entry.name, f"{facts.st_size}-{facts.st_mtime_ns}"
        elif S_ISDIR(facts.st_mode) and recursive:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", True, above | {(own.st_dev, own.st_ino)})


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
