"""The files that are derived from a job's rows: a text file for each input, and tables as trainers read them."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Iterator, Mapping

from triptych.jobs import storage, training_sets
from triptych.jobs.cells import as_text
from triptych.jobs.folder import JobFolder
from triptych.jobs.job import Row
from triptych.jobs.samples import Samples, is_exported, json_line
from triptych.jobs.scratch import ScratchMap

SKIPPED_FILE = "skipped.jsonl"


def written_text_files(folder: JobFolder) -> ScratchMap[None]:
    """Their paths in the folder. An empty file is what a power cut leaves, and does not count."""
    subfolder = folder.job.text_files.folder
    versions = storage.walk(f"{folder.uri}/{subfolder}")
    # A version begins with the file's size.
    return ScratchMap((f"{subfolder}/{name}", None) for name, version in versions if not version.startswith("0"))


class DerivedFiles:
    """The files that the folder has for its inputs now."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._kinds = (folder.job.text_files, *folder.job.other_files)
        self._paths = ScratchMap[None]()
        for subfolder in {kind.folder for kind in self._kinds}:
            self._paths.update((f"{subfolder}/{name}", None) for name, _ in storage.walk(f"{folder.uri}/{subfolder}"))

    def delete(self, name: str) -> None:
        """Deletes those of the input with this name, and its text file first."""
        for kind in self._kinds:
            wanted = kind.path(name)
            for path in list(self._paths.keys_with_prefix(wanted)):
                is_text = path.endswith(self._folder.job.text_files.suffix)
                if path == wanted or (f"{posixpath.dirname(path)}/" == wanted and not is_text):
                    self._folder.delete(path)
                    del self._paths[path]


def export(folder: JobFolder, file_format: str, drop_truncated: bool = False) -> list[tuple[str, str]]:
    """Returns the source and the reason for each row that could not be exported.

    A job writes its own formats. The others are for a job whose result is a text, and leave out failed rows.
    """
    if file_format in folder.job.export_formats:
        folder.job.export(file_format, folder.rows_in_order(), folder.create)
    elif file_format == "txt":
        _write_text_files(folder, drop_truncated)
    elif file_format == "jsonl":
        with folder.create("metadata.jsonl") as file:
            file.writelines(map(json_line, _table_rows(Samples(folder, drop_truncated))))
    elif file_format == "csv":
        _write_csv(folder, Samples(folder, drop_truncated))
    else:
        return training_sets.WRITERS[file_format](folder, Samples(folder, drop_truncated))
    return []


def write_skipped(folder: JobFolder, skipped: Mapping[str, str]) -> None:
    """It lists what the latest run left out."""
    if not skipped:
        folder.delete(SKIPPED_FILE)
        return
    with folder.create(SKIPPED_FILE) as file:
        for source, reason in skipped.items():
            file.write(json.dumps({"source": source, "reason": reason}).encode() + b"\n")


def _write_text_files(folder: JobFolder, drop_truncated: bool) -> None:
    text_files = folder.job.text_files
    written = written_text_files(folder)

    def missing_files() -> Iterator[tuple[str, bytes]]:
        columns = {"name", "status", "finish_reason", text_files.column} & set(folder.job_columns.names)
        for row in folder.rows(list(columns)):
            path = text_files.path(row["name"])
            if is_exported(row, drop_truncated) and path not in written:
                written[path] = None
                yield path, f"{row[text_files.column]}\n".encode()
            elif not is_exported(row, drop_truncated) and path in written:
                del written[path]
                folder.delete(path)

    folder.write_many(missing_files(), durable=False)


def _table_rows(samples: Samples) -> Iterator[Row]:
    return ({"file_name": _input_path(row)} | samples.fields(row) for row in samples.sorted_by(_input_path))


def _write_csv(folder: JobFolder, samples: Samples) -> None:
    with folder.create("metadata.csv") as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_csv_cell, ("file_name", *samples.field_names)))
        writer.writerows(map(_csv_cell, row.values()) for row in _table_rows(samples))
        text.detach()


def _input_path(row: Row) -> str:
    """The row's name is its input's relative path, unless the name had to be changed to make it safe or unique."""
    return row["name"] if row["source"].endswith(row["name"]) else row["source"]


def escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that begins with one of these characters, unless it is a number."""
    is_number = re.fullmatch(r"-[0-9.]+(e[-+]?[0-9]+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell


def _csv_cell(value: object) -> str:
    return "" if value is None else escape_formula(as_text(value))
