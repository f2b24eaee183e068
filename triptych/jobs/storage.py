"""Files by their URI, which is an absolute path or starts with s3://.

A fault of one file is an `OSError` or a `ValueError`. A fault of the disk, of S3 or of the credentials is a `JobError`.
"""

import errno
import io
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any, BinaryIO, TypeVar

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from triptych.errors import JobError
from triptych.jobs.scratch import ScratchMap

T = TypeVar("T")

S3 = "s3://"
# These stand for the version of a file that is not there, and of a folder that may not be read. Rows store them.
MISSING = "missing"
FORBIDDEN = "closed"
MAX_CONCURRENT_REQUESTS = 32

# The pauses between attempts on S3. Within one attempt, pyarrow itself retries most errors for six seconds.
_BACKOFF_SECONDS = (1, 4, 15)
_MAX_KEY_BYTES = 1024
# pyarrow gives S3's error codes only as text. It has no name for that of an archived object.
_OBJECT_FAULT = re.compile("NO_SUCH_KEY|NO_SUCH_BUCKET|Bucket '.*' not found|is not valid for the object's")
_DENIED = re.compile("ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status 40[13]")
_MACHINE_FAULTS = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ENOMEM, errno.EMFILE, errno.ENFILE}


def to_uri(path: str) -> str:
    # Links are not resolved, so that a row's source is the path that its user knows.
    return path.rstrip("/") if path.startswith(S3) else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _call(verb: str, uri: str, operation: Callable[[FileSystem, str], T]) -> T:
    """Runs `operation` with the URI's file system and path, and on S3 retries it."""
    pauses = list(_BACKOFF_SECONDS)
    while True:
        try:
            return operation(*_locate(uri))
        except OSError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            if not uri.startswith(S3):
                if error.errno not in _MACHINE_FAULTS:
                    raise
            elif isinstance(error, FileNotFoundError) or _OBJECT_FAULT.search(cause):
                raise
            elif _DENIED.search(cause):
                cause += ". Check the AWS credentials and their permissions"
            elif pauses:
                time.sleep(pauses.pop(0))
                continue
            raise JobError(f"cannot {verb} {uri}: {cause}") from None


def _locate(uri: str) -> tuple[FileSystem, str]:
    if not uri.startswith(S3):
        return LocalFileSystem(), uri
    path = uri.removeprefix(S3)
    bucket, _, key = path.partition("/")
    # S3 would answer with a bare 400, as it does for expired credentials.
    if len(key.encode()) > _MAX_KEY_BYTES or not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise ValueError("it is not a valid S3 bucket and key")
    return _bucket(bucket), path


@cache
def _bucket(name: str) -> FileSystem:
    """Only `from_uri` finds a bucket's region, and reads AWS_ENDPOINT_URL."""
    # Uploads run on pyarrow's I/O threads, of which it has eight by default.
    pyarrow.set_io_thread_count(max(pyarrow.io_thread_count(), MAX_CONCURRENT_REQUESTS))
    # With a delayed open, a small file is one PUT. Otherwise it is a multipart upload of three requests.
    return FileSystem.from_uri(f"{S3}{name}?allow_delayed_open=true")[0]


def stat(uri: str) -> FileInfo:
    return _call("read", uri, lambda system, path: system.get_file_info(path))


def version(info: FileInfo) -> str:
    return f"{info.size}-{info.mtime_ns}" if info.type == FileType.File else MISSING


def files_under(uri: str, recursive: bool = True) -> ScratchMap[str]:
    """Each file's version, by its path below `uri`, in order. A folder that is missing has none."""
    return ScratchMap(walk(uri, recursive))


def walk(uri: str, recursive: bool = True) -> Iterator[tuple[str, str]]:
    """As `files_under`, in no order. pyarrow holds the whole listing of an S3 prefix in memory."""
    if not uri.startswith(S3):
        return _walk(uri, "", recursive, set())
    path = uri.removeprefix(S3)
    selector = FileSelector(path, allow_not_found=True, recursive=recursive)
    found = _call("list", uri, lambda system, _: system.get_file_info(selector))
    return ((info.path[len(path) :].lstrip("/"), version(info)) for info in found if info.type == FileType.File)


def _walk(folder: str, prefix: str, recursive: bool, ancestors: set[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """pyarrow's own listing follows symbolic links in circles, and gives up at a single odd name."""
    try:
        folder_stat = Path(folder).stat()
        entries = os.scandir(folder)
    except FileNotFoundError:
        return
    except PermissionError:
        if not prefix:
            raise
        yield prefix.rstrip("/"), FORBIDDEN
        return
    inode = (folder_stat.st_dev, folder_stat.st_ino)
    if inode in ancestors:
        entries.close()
        return
    for entry in entries:
        try:
            entry_stat = entry.stat()
        except OSError:
            yield prefix + entry.name, MISSING
            continue
        if S_ISREG(entry_stat.st_mode):
            yield prefix + entry.name, f"{entry_stat.st_size}-{entry_stat.st_mtime_ns}"
        elif S_ISDIR(entry_stat.st_mode) and recursive:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", True, ancestors | {inode})


class _RetryingFile(io.RawIOBase):
    """Retries each read. tarfile would also take an `OSError` from the storage for a damaged archive."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._file = _call("read", uri, lambda system, path: system.open_input_file(path))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        # pyarrow refuses to seek past the end of an S3 object, where a tar file that is cut off points.
        start = (0, self._file.tell(), self._file.size())[whence]
        return self._file.seek(min(start + offset, self._file.size()))

    def readinto(self, buffer: Any) -> int:
        return _call("read", self._uri, lambda *_: self._file.readinto(buffer))


def open_file(uri: str) -> BinaryIO:
    # On S3, each read that the buffer cannot serve is a request.
    return io.BufferedReader(_RetryingFile(uri), 2**20 if uri.startswith(S3) else io.DEFAULT_BUFFER_SIZE)


def read(uri: str) -> bytes:
    def download(system: FileSystem, path: str) -> bytes:
        with system.open_input_file(path) as file:
            if not uri.startswith(S3):
                return file.read()
            # S3's SDK writes an error's XML into this buffer too, and parses all of it. In pyarrow's own buffer, which
            # is not cleared, the old bytes would make an archived object look like denied access.
            buffer = bytearray(file.size())
            return bytes(memoryview(buffer)[: file.readinto(buffer)])

    return _call("read", uri, download)


def write(uri: str, data: bytes, scratch: str, durable: bool = True) -> None:
    if uri.startswith(S3):
        _upload(uri, io.BytesIO(data))
        return
    with create(uri, scratch, durable) as file:
        file.write(data)


@contextmanager
def create(uri: str, scratch: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one. `scratch` is a folder on the same disk."""
    file: BinaryIO
    if uri.startswith(S3):
        with tempfile.TemporaryFile() as file:
            yield file
            _upload(uri, file)
        return
    temporary = Path(scratch, secrets.token_hex(8))
    target = Path(uri)
    for folder in (temporary.parent, target.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with temporary.open("wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(target)


def _upload(uri: str, file: BinaryIO) -> None:
    def upload(system: FileSystem, path: str) -> None:
        file.seek(0)
        with system.open_output_stream(path, compression=None) as stream:
            shutil.copyfileobj(file, stream)

    _call("write", uri, upload)


def delete(uri: str) -> None:
    with suppress(FileNotFoundError):
        _call("delete", uri, lambda system, path: system.delete_file(path))
