"""The items in a WebDataset shard, or any tar file."""

import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from triptych.jobs import storage
from triptych.jobs.items import Item, is_hidden, suffix

SUFFIXES = (".tar", ".tar.gz", ".tgz")


def shard_items(uri: str, version: str, wanted: Collection[str], most_bytes: int) -> Iterator[Item]:
    """Its members with one of the `wanted` suffixes. A damaged shard is one more item, which fails."""
    try:
        with _opened(uri) as shard:
            for member in shard:
                if member.isfile() and suffix(member.name) in wanted and not is_hidden(member.name):
                    item = Item(_source(uri, member), version, member.name, container=uri)
                    if member.size > most_bytes:
                        item.container, item.fault = None, f"the file is over the limit of {most_bytes:,} bytes."
                    yield item
    except (tarfile.TarError, EOFError, OSError) as error:
        yield Item(uri, version, "shard", fault=f"the shard is damaged or cut off: {error}")


def shard_contents(uri: str, sources: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """As far as it can be read."""
    try:
        with _opened(uri) as shard:
            for member in shard:
                if _source(uri, member) in sources and (file := shard.extractfile(member)):
                    yield _source(uri, member), file.read()
    except (tarfile.TarError, EOFError):
        return


def _source(uri: str, member: tarfile.TarInfo) -> str:
    return f"{uri}#{member.name}"


@contextmanager
def _opened(uri: str) -> Iterator[tarfile.TarFile]:
    with storage.open_file(uri) as file, tarfile.open(fileobj=file, errors="backslashreplace") as shard:
        yield shard
