"""What is left to do in a job folder."""

from collections import defaultdict
from collections.abc import Iterable

from triptych.jobs.exports import own_file, own_files
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.items import Item
from triptych.jobs.names import Names
from triptych.jobs.storage import MISSING

# An item's source and version.
Key = tuple[str, str]


def missing(folder: JobFolder, found: Iterable[Item], retry_failed: bool) -> dict[Key, Item]:
    """First removes the rows of what has changed, or is to be retried. Rows of other inputs stay."""
    items: dict[Key, Item] = {}
    for item in found:
        folder.hold()
        items.setdefault((item.source, item.version), item)
    listing, names = _Listing(items), Names()
    named, whole, pages = set[Key](), set[Key](), defaultdict[Key, set[int]](set)
    written = own_files(folder)

    def delete_own_file(name: str) -> None:
        if (file := own_file(folder.task, name)) in written:
            folder.delete(file)
            written.remove(file)

    def keep(row: Row) -> bool:
        key = row["source"], row["version"]
        # A retry also drops the failed rows that their manifest no longer lists, such as a corrected path's.
        is_input = key in items or row["origin"] in listing.origins
        if listing.outdates(row) or (retry_failed and row["status"] == "failed" and is_input):
            delete_own_file(row["name"])
            return False
        names.reserve(row["name"])
        if row["status"] == "ok" and (gone := (key[0], MISSING + "".join(key[1].partition("+")[1:]))) in items:
            whole.add(gone)
        if key in items:
            items[key].name, items[key].pages = row["name"], row.get("pages")
            named.add(key)
            if row.get("page") is not None:
                pages[key].add(row["page"])
            if row.get("page") is None or len(pages[key]) == row["pages"]:
                whole.add(key)
                pages.pop(key, None)
        return True

    folder.prune(["source", "version", "name", "origin", *["page", "pages"] * (folder.task == "parse")], keep)
    todo = {key: item for key, item in items.items() if key not in whole}
    for key, item in todo.items():
        item.name = item.name if key in named else names.give(item)
        item.done = frozenset(pages[key]) if key in pages else item.done
        delete_own_file(item.name)
    return todo


class _Listing:
    def __init__(self, items: dict[Key, Item]) -> None:
        self._items = items
        self.origins = {item.origin for item in items.values()} - {""}
        self._bytes = {source: version.partition("+")[0] for source, version in items}
        self._listed = {(item.origin, item.source) for item in items.values() if item.origin}

    def outdates(self, row: Row) -> bool:
        source, origin, now = row["source"], row["origin"], self._bytes.get(row["source"])
        # A file that has gone may only be on a disk that is not mounted.
        if (source, row["version"]) in self._items or now == MISSING:
            return False
        if now is not None and now != row["version"].partition("+")[0]:
            return True
        # Its prompt has changed in its own manifest, or it was a part of a file that no longer has it.
        is_part = origin in self.origins and (source == origin or source.startswith(f"{origin}#"))
        return is_part or (origin, source) in self._listed
