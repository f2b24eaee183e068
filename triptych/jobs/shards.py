"""The items in a WebDataset shard, or any tar file."""

import gzip
import tarfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from triptych.jobs import storage
from triptych.jobs.items import Item, is_hidden, suffix

SUFFIXES = (".tar", ".tar.gz", ".tgz")
_DAMAGE = tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error


def shard_items(uri: str, version: str, wanted: Collection[str] | None, max_bytes: int) -> Iterator[Item]:
    """The members that have one of the `wanted` suffixes, or all. A damaged shard is one more, failed item."""
    try:
        for source, member, _ in _members(uri):
            if (wanted is None or suffix(member.name) in wanted) and not is_hidden(member.name):
                fault = f"the file is over the limit of {max_bytes:,} bytes." if member.size > max_bytes else None
                yield Item(source, version, member.name, origin=uri, is_embedded=not fault, fault=fault)
    except _DAMAGE as error:
        yield Item(uri, version, "shard", origin=uri, fault=f"the shard is damaged or cut off: {error}")


def shard_contents(uri: str, sources: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The source and the bytes of each of `sources`, up to the first damage in the shard."""
    with suppress(*_DAMAGE):
        for source, member, shard in _members(uri):
            if source in sources and (file := shard.extractfile(member)):
                yield source, file.read()


def _members(uri: str) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """Each file, with its source. A name that comes again gets a number."""
    seen = Counter[str]()
    with storage.open_file(uri) as file, tarfile.open(fileobj=file, errors="backslashreplace") as shard:
        for member in (member for member in shard if member.isfile()):
            seen[member.name] += 1
            source = f"{uri}#{member.name}"
            if seen[member.name] > 1:
                source += f"#{seen[member.name]}"
            yield source, member, shard
        # tarfile takes a bad header for the end of the archive, and gzip verifies its checksum only at the very end.
        stream: Any = shard.fileobj
        stream.seek(shard.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("a header is unreadable, and any members after it are lost")
        while stream.read(2**20):
            pass
