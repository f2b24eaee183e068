"""A run's input rows, and the distinct work that they ask for, in a temporary database."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from triptych.jobs.cells import ColumnTypes, output_names
from triptych.jobs.folder import JobFolder
from triptych.jobs.items import Item, suffix
from triptych.jobs.job import Row
from triptych.jobs.scratch import scratch_database

# It stands for no row number or no page, because a unique index tells one null from another.
NONE = -1
_CHUNK_ITEMS = 1024

_TABLES = """
CREATE TABLE work (
    id INTEGER PRIMARY KEY, source TEXT, version TEXT, item BLOB,
    container INTEGER,  -- The origin that holds its bytes, or 0.
    is_later INTEGER,  -- It has one of the job's `later_suffixes`.
    name TEXT, pages INTEGER, is_finished INTEGER DEFAULT 0,
    UNIQUE (source, version)
);
CREATE TABLE inputs (
    id INTEGER PRIMARY KEY, work INTEGER, origin INTEGER, row INTEGER, row_version TEXT, cells BLOB,
    UNIQUE (work, origin, row)
);
-- Each result that there is, and for one that an earlier run stored, a row that has it.
CREATE TABLE results (
    work INTEGER, page INTEGER, part TEXT, position INTEGER, PRIMARY KEY (work, page)
) WITHOUT ROWID;
"""


class Listing:
    """Each input row belongs to one piece of work, and gets a copy of its result, or of that of each page."""

    def __init__(self, folder: JobFolder, items: Iterable[Item]) -> None:
        self._folder = folder
        self.database = scratch_database(self, _TABLES)
        # A number for each manifest and shard. Files that neither lists have the origin "".
        self.origins = {"": 0}
        self.column_types = ColumnTypes()
        for _, group in groupby(items, lambda item: item.origin):
            while chunk := list(islice(group, _CHUNK_ITEMS)):
                folder.renew_lock()
                self.column_types.add_items(chunk)
                for item in chunk:
                    self._add(item)
        self._origin_names = list(self.origins)
        self.output_names = output_names(self.column_types.types, folder.job_columns.names)

    def find_work(self, source: str, version: str) -> int | None:
        found = self.database.execute("SELECT id FROM work WHERE source = ? AND version = ?", [source, version])
        return (found.fetchone() or [None])[0]

    def is_finished(self, work: int) -> bool:
        return bool(self.database.execute("SELECT is_finished FROM work WHERE id = ?", [work]).fetchone()[0])

    def count_remaining(self) -> int:
        return self.database.execute("SELECT count(*) FROM work WHERE NOT is_finished").fetchone()[0]

    def remaining(self) -> Iterator[Item]:
        """The work that is left, in the order of the inputs, but with the items embedded in one file together."""
        query = "SELECT id, item, name, pages FROM work WHERE NOT is_finished ORDER BY container, id"
        for work, pickled, name, pages in self.database.execute(query):
            item: Item = pickle.loads(pickled)
            item.name = name
            item.pages = pages
            if pages:
                done = self.database.execute("SELECT page FROM results WHERE work = ?", [work])
                item.done_pages = frozenset(page for (page,) in done)
            yield item

    def add_result(self, work: int, row: Row, part: str | None = None, position: int | None = None) -> bool:
        """Returns false if the work already has this result, as when a retried task delivers it again."""
        page = NONE if row.get("page") is None else row["page"]
        insert = "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)"
        if not self.database.execute(insert, [work, page, part, position]).rowcount:
            return False
        update = """
            UPDATE work SET name = :name, pages = :pages, is_finished = is_finished OR :is_whole
                OR :pages IS (SELECT count(*) FROM results WHERE work = :work) WHERE id = :work
        """
        values = {"work": work, "name": row["name"], "pages": row.get("pages"), "is_whole": page == NONE}
        self.database.execute(update, values)
        return True

    def output_rows(self, work: int, result: Row) -> Iterator[Row]:
        """The result, once for each input row that asks for this work."""
        query = "SELECT origin, row, row_version, cells FROM inputs WHERE work = ?"
        return (result | self.input_columns(*found) for found in self.database.execute(query, [work]))

    def input_columns(self, origin: int, row: int, row_version: str | None, cells: bytes) -> Row:
        """From the fields of `inputs` to the output's columns."""
        values: dict[str, Any] = pickle.loads(cells)
        columns = {self.output_names[name]: value for name, value in values.items()}
        number = None if row == NONE else row
        return columns | {"origin": self._origin_names[origin], "row": number, "row_version": row_version}

    def _add(self, item: Item) -> None:
        self._folder.job.check_item(item)
        origin = self.origins.setdefault(item.origin, len(self.origins))
        work = self.find_work(item.source, item.version)
        if work is None:
            later_suffixes = self._folder.job.later_suffixes
            is_later = bool(later_suffixes) and suffix(item.name) in later_suffixes
            pickled = pickle.dumps(replace(item, row=None, cells={}, cell_types=None))
            insert = "INSERT INTO work (source, version, item, container, is_later) VALUES (?, ?, ?, ?, ?)"
            values = [item.source, item.version, pickled, origin if item.is_embedded else 0, is_later]
            work = self.database.execute(insert, values).lastrowid
        row = NONE
        row_version = None
        if item.row is not None:
            row = item.row
            row_version = hashlib.sha256(repr(item.cells).encode(errors="replace")).hexdigest()[:12]
        insert = "INSERT OR IGNORE INTO inputs (work, origin, row, row_version, cells) VALUES (?, ?, ?, ?, ?)"
        self.database.execute(insert, [work, origin, row, row_version, pickle.dumps(item.cells)])
