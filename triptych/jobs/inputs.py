"""From what a command names to its items: files, folders, globs, manifests and shards."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pyarrow.fs import FileInfo, FileType

from triptych.errors import JobError
from triptych.jobs import shards, storage, tables
from triptych.jobs.items import SUFFIXES, Item, Task, file_version, is_hidden, is_url, suffix
from triptych.jobs.manifests import manifest_contents, manifest_items

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass
class Inputs:
    """`skipped` counts the files in folders that are of no kind that the task reads."""

    task: Task
    output: str
    most_bytes: int
    skipped: int = 0

    def items(self, places: Sequence[str]) -> Iterator[Item]:
        for place in places:
            count = 0
            try:
                for item in self._at(place):
                    count += 1
                    if item.prompt and self.task == "caption":
                        item.version += f"-{hashlib.sha256(item.prompt.encode(errors='replace')).hexdigest()[:16]}"
                    yield item
            except (OSError, ValueError) as error:
                raise JobError(f"cannot read {place}: {error}") from None
            if not count:
                raise JobError(f"{place} has nothing to {self.task}")

    def _at(self, place: str) -> Iterator[Item]:
        if is_url(place):
            yield Item(place, name=posixpath.basename(place.partition("?")[0]))
            return
        uri = storage.to_uri(place)
        if (info := storage.stat(uri)).type == FileType.File:
            yield from self._file(uri, info.base_name, info)
            return
        root, pattern = uri, None
        if info.type != FileType.Directory:
            if not (wild := re.search(r"/[^/]*[*?\[]", uri)):
                raise JobError(f"{place} does not exist")
            root, pattern = uri[: wild.start()], uri[wild.start() + 1 :]
        matches = _matcher(pattern or "**")
        for name, info in storage.files_under(root or "/", not pattern or "/" in pattern or "**" in pattern).items():
            file = f"{root}/{name}"
            if is_hidden(name) or file.startswith(f"{self.output}/") or not matches.fullmatch(name):
                continue
            # A folder's own metadata.csv is no input, unless a pattern asks for its kind.
            asked = pattern and suffix(pattern) == suffix(name)
            if asked or suffix(name) in SUFFIXES[self.task] or name.lower().endswith(shards.SUFFIXES):
                yield from self._file(file, name, info)
            else:
                self.skipped += 1

    def _file(self, uri: str, name: str, info: FileInfo) -> Iterator[Item]:
        if suffix(uri) in tables.SUFFIXES:
            yield from manifest_items(uri)
        elif uri.lower().endswith(shards.SUFFIXES):
            yield from shards.shard_items(uri, file_version(info), SUFFIXES[self.task], self.most_bytes)
        else:
            yield Item(uri, file_version(info), name)


def with_contents(items: Sequence[Item]) -> Iterator[Item]:
    """All have one container, or none. It is read once, from start to end."""
    if not (container := items[0].container):
        yield from items
        return
    waiting = {item.source: item for item in items}
    is_manifest = suffix(container) in tables.SUFFIXES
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
