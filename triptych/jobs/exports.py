"""The files that follow from a job's rows: Markdown for each document, and captions as trainers read them."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from triptych.jobs import storage
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.items import Task
from triptych.jobs.names import with_suffix


def own_file(task: Task, name: str) -> str:
    return f"markdown/{with_suffix(name, '.md')}" if task == "parse" else f"txt/{with_suffix(name, '.txt')}"


def own_files(folder: JobFolder) -> set[str]:
    """Those that are there. An empty one is what a power cut has left."""
    kind = "markdown" if folder.task == "parse" else "txt"
    return {
        f"{kind}/{name}" for name, version in storage.files_under(f"{folder.uri}/{kind}").items() if version[0] != "0"
    }


class Documents:
    """Holds each document's pages until it is whole, and then writes it."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._open = folder, defaultdict[str, dict[int, str]](dict)
        written = own_files(folder)
        rows = folder.rows(["name", "page", "pages", "status", "markdown"])
        self.add(row for row in rows if own_file("parse", row["name"]) not in written)

    def add(self, rows: Iterable[Row]) -> None:
        """Only rows that are committed. A file that could not be opened has no pages, and gets no Markdown."""
        self._folder.write_many(self._completed(rows))

    def _completed(self, rows: Iterable[Row]) -> Iterator[tuple[str, bytes]]:
        for row in (row for row in rows if row["page"] is not None):
            pages = self._open[row["name"]]
            pages[row["page"]] = row["markdown"] if row["status"] == "ok" else f"<!-- page {row['page']} failed -->"
            if len(self._open[row["name"]]) == row["pages"]:
                text = "\n\n".join(text for _, text in sorted(self._open.pop(row["name"]).items()) if text)
                yield own_file("parse", row["name"]), f"{text}\n".encode()


def export(folder: JobFolder, kind: str) -> None:
    """`kind` is txt, jsonl or csv. Failed rows are left out."""
    rows = (row for row in folder.rows(["source", "name", "status", "caption"]) if row["status"] == "ok")
    if kind == "txt":
        written = own_files(folder)
        files = ((own_file("caption", row["name"]), f"{row['caption']}\n".encode()) for row in rows)
        folder.write_many(((name, data) for name, data in files if name not in written), durable=False)
        return
    # A name that had to be changed leads to no image.
    pairs = sorted((r["name"] if r["source"].endswith(r["name"]) else r["source"], r["caption"]) for r in rows)
    text = io.StringIO()
    if kind == "jsonl":
        text.writelines(json.dumps({"file_name": name, "text": caption}) + "\n" for name, caption in pairs)
    else:
        csv.writer(text).writerows([("file_name", "text"), *(map(_as_text, pair) for pair in pairs)])
    folder.write(f"metadata.{kind}", text.getvalue().encode())


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
