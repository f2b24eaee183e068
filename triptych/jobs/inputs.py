"""From what a command names to its items: files, folders, globs, manifests and shards."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pyarrow.fs import FileType

from triptych.errors import JobError
from triptych.jobs import shards, storage, tables
from triptych.jobs.items import Item, is_hidden, is_url, suffix
from triptych.jobs.job import Job
from triptych.jobs.manifests import manifest_contents, manifest_items

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass
class Inputs:
    """`skipped` counts the files in folders that are of no kind that the task reads."""

    job_type: type[Job]
    output: str
    max_bytes: int
    skipped: int = 0

    def items(self, places: Sequence[str]) -> Iterator[Item]:
        for place in places:
            count = 0
            try:
                for item in self._at(place):
                    count += 1
                    if item.prompt and self.job_type.takes_prompts:
                        item.version += f"+{hashlib.sha256(item.prompt.encode(errors='replace')).hexdigest()[:16]}"
                    yield _storable(item)
            except (OSError, ValueError, re.error) as error:
                raise JobError(f"cannot read {place}: {error}") from None
            if not count:
                raise JobError(f"{place} has nothing to {self.job_type.name}")

    def _at(self, place: str) -> Iterator[Item]:
        if is_url(place):
            yield Item(place, name=posixpath.basename(place.partition("?")[0]))
            return
        uri = storage.to_uri(place)
        if uri == self.output or uri.startswith(f"{self.output}/metadata."):
            raise JobError(f"the output would mix with the input {place}. Choose another --output")
        if (info := storage.stat(uri)).type == FileType.File:
            yield from self._file(uri, info.base_name, storage.version(info))
            return
        root, pattern = uri, None
        if info.type != FileType.Directory:
            if not (wild := re.search(r"/[^/]*[*?\[]", uri)):
                raise JobError(f"{place} does not exist")
            root, pattern = uri[: wild.start()], uri[wild.start() + 1 :]
        matches = _matcher(pattern or "**")
        deep = not pattern or "/" in pattern or "**" in pattern
        for name, version in storage.files_under(root or "/", deep).items():
            file = f"{root}/{name}"
            if is_hidden(name) or file.startswith(f"{self.output}/"):
                continue
            if version == storage.CLOSED:
                yield Item(file, version, name, fault="this folder may not be read.")
            elif matches.fullmatch(name):
                # A folder's own metadata.csv is no input, unless a pattern asks for its kind.
                asked = pattern and suffix(pattern) == suffix(name)
                if asked or suffix(name) in self.job_type.suffixes or name.lower().endswith(shards.SUFFIXES):
                    yield from self._file(file, name, version)
                else:
                    self.skipped += 1

    def _file(self, uri: str, name: str, version: str) -> Iterator[Item]:
        if uri.lower().endswith(shards.SUFFIXES):
            yield from shards.shard_items(uri, version, self.job_type.suffixes, self.max_bytes)
        elif tables.is_manifest(uri):
            yield from manifest_items(uri)
        else:
            yield Item(uri, version, name)


def _storable(item: Item) -> Item:
    """Python stands half a surrogate pair in for what is not Unicode, and Parquet cannot hold that."""
    source, prompt = (text.encode(errors="backslashreplace").decode() for text in (item.source, item.prompt or ""))
    if (source, prompt) == (item.source, item.prompt or ""):
        return item
    return replace(
        item, source=source, prompt=prompt or None, is_embedded=False, fault="its name or prompt is not UTF-8."
    )


def with_contents(items: Sequence[Item]) -> Iterator[Item]:
    """All are inside one file, which is read once from start to end, or none is."""
    if not (container := items[0].is_embedded and items[0].origin):
        yield from items
        return
    waiting = {item.source: item for item in items}
    is_manifest = not container.lower().endswith(shards.SUFFIXES)
    for source, data in manifest_contents(container) if is_manifest else shards.shard_contents(container, waiting):
        if item := waiting.pop(source, None):
            yield replace(item, data=data)
    for item in waiting.values():
        yield replace(item, fault=f"{container} is cut off before the end of this item.")


def _matcher(pattern: str) -> re.Pattern[str]:
    def spelled(part: re.Match[str]) -> str:
        if part[0].startswith("[") and len(part[0]) > 1:
            return part[0].replace("\\", "\\\\").replace("[!", "[^", 1)
        return _WILDCARDS.get(part[0]) or re.escape(part[0])

    return re.compile(re.sub(r"(?s)\*\*/|\*\*|\[[^]/]+]|.", spelled, pattern), re.DOTALL)
