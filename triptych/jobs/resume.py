"""What is left to do in a job folder."""

from collections import defaultdict
from collections.abc import Iterable

from triptych.jobs.exports import own_file
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.items import Item
from triptych.jobs.names import Names

Key = tuple[str, str]


def missing(folder: JobFolder, found: Iterable[Item], retry_failed: bool) -> dict[Key, Item]:
    """First removes the rows of what has changed, or is to be retried. Rows of other sources stay."""
    items: dict[Key, Item] = {}
    for item in found:
        folder.hold()
        items.setdefault((item.source, item.version), item)
    sources, names = {source for source, _ in items}, Names()
    named, whole, pages = set[Key](), set[Key](), defaultdict[Key, set[int]](set)

    def keep(row: Row) -> bool:
        key = row["source"], row["version"]
        outdated = row["source"] in sources and key not in items
        if outdated or (retry_failed and row["status"] == "failed" and key in items):
            folder.delete(own_file(folder.task, row["name"]))
            return False
        names.reserve(row["name"])
        if key in items:
            items[key].name = row["name"]
            named.add(key)
            if row.get("page") is not None:
                pages[key].add(row["page"])
            if row.get("page") is None or len(pages[key]) == row["pages"]:
                whole.add(key)
                pages.pop(key, None)
        return True

    folder.prune(["source", "version", "name", *["page", "pages"] * (folder.task == "parse")], keep)
    todo = {key: item for key, item in items.items() if key not in whole}
    for key, item in todo.items():
        item.name = item.name if key in named else names.give(item)
        item.done = frozenset(pages[key]) if key in pages else item.done
    return todo
