"""Lists the items in what a command names: files, folders, globs, manifests and shards."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pyarrow.fs import FileType

from triptych.errors import JobError
from triptych.jobs import shards, storage, tables
from triptych.jobs.items import Item, is_hidden, is_url, suffix
from triptych.jobs.job import Job
from triptych.jobs.manifests import manifest_contents, manifest_items
from triptych.jobs.scratch import ScratchMap

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass
class Inputs:
    """`skipped` has the reason for each file in a folder or a glob that the job leaves out."""

    job: Job
    output: str
    max_bytes: int
    skipped: ScratchMap[str] = field(default_factory=ScratchMap)

    def items(self, paths: Sequence[str]) -> Iterator[Item]:
        for path in paths:
            count = 0
            try:
                for item in self._list(path):
                    count += 1
                    if item.row is None:
                        self._fill_first_file_column(item, path)
                    yield _storable(with_digest(item))
            except (OSError, ValueError, re.error) as error:
                raise JobError(f"cannot read {path}: {error}") from None
            if not count:
                raise JobError(f"{path} has nothing to {self.job.name}")

    def _fill_first_file_column(self, item: Item, path: str) -> None:
        columns = self.job.file_columns
        if columns is None:
            return
        if not columns:
            raise JobError(f"{path} is not a manifest, and this job takes no files")
        if lacking := [name for name in self.job.required_columns if name != columns[0]]:
            raise JobError(f"{path} gives only files, and this job also needs {lacking[0]}. List them in a manifest")
        item.files = {columns[0]: item.source}

    def _list(self, path: str) -> Iterator[Item]:
        if is_url(path):
            yield Item(path, name=posixpath.basename(path.partition("?")[0]))
            return
        uri = storage.to_uri(path)
        if uri == self.output or uri.startswith(f"{self.output}/metadata."):
            raise JobError(f"the output would mix with the input {path}. Choose another --output")
        info = storage.stat(uri)
        if info.type == FileType.File:
            yield from self._file_items(uri, info.base_name, storage.version(info))
            return
        root = uri
        pattern = None
        if info.type != FileType.Directory:
            first_wildcard = re.search(r"/[^/]*[*?\[]", uri)
            if not first_wildcard:
                raise JobError(f"{path} does not exist")
            root = uri[: first_wildcard.start()]
            pattern = uri[first_wildcard.start() + 1 :]
        regex = _glob_to_regex(pattern or "**")
        recursive = not pattern or "/" in pattern or "**" in pattern
        for name, version in storage.files_under(root or "/", recursive).items():
            file = f"{root}/{name}"
            if file.startswith(f"{self.output}/"):
                continue
            if is_hidden(name):
                if regex.fullmatch(name):
                    self.skipped[file] = "it is hidden"
            elif version == storage.FORBIDDEN:
                yield Item(file, version, name, fault="this folder may not be read.")
            elif regex.fullmatch(name):
                # A folder's own metadata.csv is not an input, unless the glob ends in that suffix.
                asked = pattern and suffix(pattern) == suffix(name)
                if posixpath.basename(name).startswith("~$"):
                    self.skipped[file] = "it is the lock file of an open Office document"
                elif asked or name.lower().endswith(shards.SUFFIXES):
                    yield from self._file_items(file, name, version)
                elif self.job.suffixes is None or suffix(name) in self.job.suffixes:
                    yield Item(file, version, name)
                else:
                    kind = f"{suffix(name)} files" if suffix(name) else "files without a suffix"
                    self.skipped[file] = f"{self.job.name} takes no {kind} from a folder"

    def _file_items(self, uri: str, name: str, version: str) -> Iterator[Item]:
        may_be_document = suffix(uri) in (".csv", ".tsv") and suffix(uri) in (self.job.suffixes or ())
        if uri.lower().endswith(shards.SUFFIXES):
            yield from shards.shard_items(uri, version, self.job.suffixes, self.max_bytes)
        elif may_be_document and not tables.names_files(uri):
            yield Item(uri, version, name)
        elif tables.is_manifest(uri):
            yield from manifest_items(uri, self.job)
        else:
            yield Item(uri, version, name)


def with_digest(item: Item) -> Item:
    """Ends the item's version with a digest of all that its work depends on, apart from its first file."""
    version, _, other_versions = item.version.partition("+")
    text = item.prompt or ""
    if item.columns or item.files:
        text += repr((sorted(item.columns.items()), sorted(item.files.items()), other_versions))
    if text:
        item.version = f"{version}+{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"
    return item


def _storable(item: Item) -> Item:
    """Python decodes bytes that are not UTF-8 to lone surrogates, which Parquet cannot store. Such an item fails."""
    source = item.source.encode(errors="backslashreplace").decode()
    prompt = (item.prompt or "").encode(errors="backslashreplace").decode()
    if (source, prompt) == (item.source, item.prompt or ""):
        return item
    return replace(
        item, source=source, prompt=prompt or None, is_embedded=False, fault="its name or prompt is not UTF-8."
    )


def with_contents(items: Sequence[Item]) -> Iterator[Item]:
    """Gives embedded items their `data`. Either all of the items are embedded in the same file, or none is."""
    if not items[0].is_embedded:
        yield from items
        return
    container = items[0].origin
    waiting = {item.source: item for item in items}
    is_shard = container.lower().endswith(shards.SUFFIXES)
    contents = shards.shard_contents(container, waiting) if is_shard else manifest_contents(container)
    for source, data in contents:
        if item := waiting.pop(source, None):
            yield replace(item, data=data)
        if not waiting:
            return
    for item in waiting.values():
        yield replace(item, fault=f"{container} is cut off before the end of this item.")


def _glob_to_regex(pattern: str) -> re.Pattern[str]:
    def translate(part: re.Match[str]) -> str:
        if part[0].startswith("[") and len(part[0]) > 1:
            return part[0].replace("\\", "\\\\").replace("[!", "[^", 1)
        return _WILDCARDS.get(part[0]) or re.escape(part[0])

    return re.compile(re.sub(r"(?s)\*\*/|\*\*|\[[^]/]+]|.", translate, pattern), re.DOTALL)
