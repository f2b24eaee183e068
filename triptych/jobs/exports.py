"""The files that are derived from a job's rows: a text file for each input, and tables as trainers read them."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from triptych.jobs import storage
from triptych.jobs.folder import JobFolder, Row


def written_text_files(folder: JobFolder) -> set[str]:
    """Their paths in the folder. An empty file is what a power cut leaves, and does not count."""
    subfolder = folder.job_type.text_files.folder
    versions = storage.files_under(f"{folder.uri}/{subfolder}")
    # A version begins with the file's size.
    return {f"{subfolder}/{name}" for name, version in versions.items() if not version.startswith("0")}


class DocumentWriter:
    """Holds each document's pages until all of them have rows, and then writes its text file."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._files = folder.job_type.text_files
        self._unfinished: defaultdict[str, dict[int, str]] = defaultdict(dict)
        written = written_text_files(folder)
        rows = folder.rows(["name", "page", "pages", "status", self._files.column])
        self.add(row for row in rows if self._files.path(row["name"]) not in written)

    def add(self, rows: Iterable[Row]) -> None:
        """The rows must be committed already. A document that could not be opened has no pages, and gets no file."""
        self._folder.write_many(self._completed_files(rows))

    def _completed_files(self, rows: Iterable[Row]) -> Iterator[tuple[str, bytes]]:
        for row in rows:
            page = row["page"]
            if page is None:
                continue
            pages = self._unfinished[row["name"]]
            pages[page] = row[self._files.column] if row["status"] == "ok" else f"<!-- page {page} failed -->"
            if len(pages) == row["pages"]:
                del self._unfinished[row["name"]]
                document = "\n\n".join(text for _, text in sorted(pages.items()) if text)
                yield self._files.path(row["name"]), f"{document}\n".encode()


def export(folder: JobFolder, file_format: str) -> None:
    """`file_format` is txt, jsonl or csv. Failed rows are left out."""
    text_files = folder.job_type.text_files
    column = text_files.column
    rows = (row for row in folder.rows(["source", "name", "status", column]) if row["status"] == "ok")
    if file_format == "txt":
        written = written_text_files(folder)
        files = ((text_files.path(row["name"]), f"{row[column]}\n".encode()) for row in rows)
        folder.write_many(((path, data) for path, data in files if path not in written), durable=False)
        return
    pairs = sorted((_input_path(row), row[column]) for row in rows)
    table = io.StringIO()
    if file_format == "jsonl":
        table.writelines(json.dumps({"file_name": path, "text": text}) + "\n" for path, text in pairs)
    else:
        writer = csv.writer(table)
        writer.writerow(("file_name", "text"))
        writer.writerows(map(_escape_formula, pair) for pair in pairs)
    folder.write(f"metadata.{file_format}", table.getvalue().encode())


def _input_path(row: Row) -> str:
    """The row's name is its input's relative path, unless the name had to be changed to make it safe or unique."""
    return row["name"] if row["source"].endswith(row["name"]) else row["source"]


def _escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that begins with one of these characters."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
