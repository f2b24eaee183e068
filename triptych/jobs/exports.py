"""The files that are derived from a job's rows: a text file for each input, and tables as trainers read them."""

import csv
import io
import json
import posixpath
from collections import defaultdict

from triptych.jobs import storage
from triptych.jobs.folder import JobFolder, Row

SKIPPED_FILE = "skipped.jsonl"


def written_text_files(folder: JobFolder) -> set[str]:
    """Their paths in the folder. An empty file is what a power cut leaves, and does not count."""
    subfolder = folder.job.text_files.folder
    versions = storage.files_under(f"{folder.uri}/{subfolder}")
    # A version begins with the file's size.
    return {f"{subfolder}/{name}" for name, version in versions.items() if not version.startswith("0")}


class DerivedFiles:
    """The files that the folder has for its inputs now."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._kinds = (folder.job.text_files, *folder.job.other_files)
        # Each file is listed under its own path, and under that of its folder.
        self._paths: defaultdict[str, list[str]] = defaultdict(list)
        for subfolder in {kind.folder for kind in self._kinds}:
            for name in storage.files_under(f"{folder.uri}/{subfolder}"):
                path = f"{subfolder}/{name}"
                self._paths[path].append(path)
                if not path.endswith(folder.job.text_files.suffix):
                    self._paths[f"{posixpath.dirname(path)}/"].append(path)

    def delete(self, name: str) -> None:
        """Deletes those of the input with this name, and its text file first."""
        for kind in self._kinds:
            for path in self._paths.pop(kind.path(name), ()):
                self._folder.delete(path)


def export(folder: JobFolder, file_format: str) -> None:
    """`file_format` is one of the job's own, or else txt, jsonl or csv, which leave out failed rows."""
    if file_format in folder.job.export_formats:
        folder.job.export(file_format, folder.rows(), folder.create)
        return
    text_files = folder.job.text_files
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
        writer.writerows(map(escape_formula, pair) for pair in pairs)
    folder.write(f"metadata.{file_format}", table.getvalue().encode())


def write_skipped(folder: JobFolder, skipped: dict[str, str]) -> None:
    """It lists what the latest run left out."""
    lines = [json.dumps({"source": source, "reason": reason}) + "\n" for source, reason in skipped.items()]
    if lines:
        folder.write(SKIPPED_FILE, "".join(lines).encode())
    else:
        folder.delete(SKIPPED_FILE)


def _input_path(row: Row) -> str:
    """The row's name is its input's relative path, unless the name had to be changed to make it safe or unique."""
    return row["name"] if row["source"].endswith(row["name"]) else row["source"]


def escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that begins with one of these characters."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
