"""What is left to do in a job folder."""

from collections import defaultdict
from collections.abc import Iterable

from triptych.jobs.exports import DerivedFiles
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.items import Item, suffix
from triptych.jobs.names import UniqueNames
from triptych.jobs.storage import MISSING

# An item's source and version.
Key = tuple[str, str]


def remaining_items(folder: JobFolder, found: Iterable[Item], retry_failed: bool) -> dict[Key, Item]:
    """First removes the rows of inputs that have changed or are to be retried. The rows of other inputs stay."""
    items: dict[Key, Item] = {}
    for item in found:
        folder.renew_lock()
        items.setdefault((item.source, item.version), item)
    listing = _Listing(items)
    names = UniqueNames()
    begun: set[Key] = set()
    finished: set[Key] = set()
    done_pages: defaultdict[Key, set[int]] = defaultdict(set)
    files = DerivedFiles(folder)

    def keep(row: Row) -> bool:
        key = (row["source"], row["version"])
        # A retry also drops the failed rows that their manifest no longer lists, such as that of a corrected path.
        is_input = key in items or row["origin"] in listing.origins
        if listing.outdates(row) or (retry_failed and row["status"] == "failed" and is_input):
            files.delete(row["name"])
            return False
        names.reserve(row["name"])
        # A file that has gone since its row succeeded keeps that row, and gets no failed one.
        _, plus, prompt_digest = row["version"].partition("+")
        key_if_gone = (row["source"], f"{MISSING}{plus}{prompt_digest}")
        if row["status"] == "ok" and key_if_gone in items:
            finished.add(key_if_gone)
        if key in items:
            items[key].name = row["name"]
            items[key].pages = row.get("pages")
            begun.add(key)
            if row.get("page") is not None:
                done_pages[key].add(row["page"])
            if row.get("page") is None or len(done_pages[key]) == row["pages"]:
                finished.add(key)
                done_pages.pop(key, None)
        return True

    columns = ["source", "version", "name", "origin"]
    if folder.job.has_pages:
        columns += ["page", "pages"]
    folder.prune(columns, keep)
    remaining = {key: item for key, item in items.items() if key not in finished}
    later_suffixes = folder.job.later_suffixes
    for key, item in sorted(remaining.items(), key=lambda entry: suffix(entry[1].name) in later_suffixes):
        if key not in begun:
            item.name = names.assign(item)
        if key in done_pages:
            item.done_pages = frozenset(done_pages[key])
        files.delete(item.name)
    return remaining


class _Listing:
    """The inputs as they are now, against which stored rows are checked."""

    def __init__(self, items: dict[Key, Item]) -> None:
        self._items = items
        self.origins = {item.origin for item in items.values() if item.origin}
        self._content_versions = {source: _without_prompt(version) for source, version in items}
        self._listed = {(item.origin, item.source) for item in items.values() if item.origin}

    def outdates(self, row: Row) -> bool:
        source = row["source"]
        origin = row["origin"]
        current = self._content_versions.get(source)
        # A file that is missing may only be on a disk that is not mounted.
        if (source, row["version"]) in self._items or current == MISSING:
            return False
        if current is not None and current != _without_prompt(row["version"]):
            return True
        was_removed_from_origin = origin in self.origins and (source == origin or source.startswith(f"{origin}#"))
        has_new_prompt = (origin, source) in self._listed
        return was_removed_from_origin or has_new_prompt


def _without_prompt(version: str) -> str:
    return version.partition("+")[0]
