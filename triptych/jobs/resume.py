"""Brings a job folder's rows in line with the inputs as they are now, so that only new work is left to do."""

import pickle
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import pyarrow as pa

from triptych.jobs.cells import ColumnTypes
from triptych.jobs.exports import DerivedFiles
from triptych.jobs.folder import JobFolder
from triptych.jobs.items import is_embedded_in
from triptych.jobs.job import Row
from triptych.jobs.listing import NONE, Listing
from triptych.jobs.names import UniqueNames
from triptych.jobs.storage import MISSING

_TABLES = """
-- The input rows whose output is stored as it should be.
CREATE TABLE current (input INTEGER, page INTEGER, PRIMARY KEY (input, page)) WITHOUT ROWID;
-- The stored rows that are to be removed, or else to lose their row number.
CREATE TABLE edits (part TEXT, position INTEGER, is_removed INTEGER, PRIMARY KEY (part, position)) WITHOUT ROWID;
"""
_COLUMNS = ["source", "version", "name", "origin", "row", "row_version", "status"]


def resume(folder: JobFolder, listing: Listing, retry_failed: bool) -> int:
    """Returns how many of the folder's rows are not new. Afterwards, `listing.remaining` has the work to do.

    The rows of inputs that have changed or are to be retried are removed, and those of other inputs stay. An input row
    that is new, or has another number or other cells, gets a copy of the stored result for its work. Copies are
    committed before any row is removed, so a kill loses no result.
    """
    review = _Review(folder, listing, retry_failed)
    for part, table in folder.scan(_COLUMNS + (["page", "pages"] if folder.job.has_pages else [])):
        for position, row in enumerate(table.to_pylist()):
            review.check(row, part, position)
    folder.set_own_columns(_own_columns(folder, listing))
    folder.commit(_copies(folder, listing))
    for part in folder.scanned_parts:
        edits = listing.database.execute("SELECT position, is_removed FROM edits WHERE part = ?", [part]).fetchall()
        removed = {position for position, is_removed in edits if is_removed}
        folder.edit(part, removed, unnumbered={position for position, _ in edits} - removed)
    folder.save_summary()
    review.name_remaining()
    return min(review.kept_results, folder.total)


class _Review:
    def __init__(self, folder: JobFolder, listing: Listing, retry_failed: bool) -> None:
        self._folder = folder
        self._listing = listing
        self._database = listing.database
        self._retry_failed = retry_failed
        self._names = UniqueNames()
        self._files = DerivedFiles(folder)
        self._database.executescript(_TABLES)
        self.kept_results = 0

    def check(self, row: Row, part: str, position: int) -> None:
        work = self._listing.find_work(row["source"], row["version"])
        origin = self._listing.origins.get(row["origin"] or "")
        # A retry also drops the failed rows that their manifest no longer lists, such as that of a corrected path.
        is_retried = self._retry_failed and row["status"] == "failed" and (work or origin)
        work = work or (None if is_retried else self._work_of_missing_file(row))
        if is_retried or (not work and self._is_outdated(row, origin)):
            self._files.delete(row["name"])
            self._edit(part, position, is_removed=True)
            return
        self.kept_results += 1
        if not work or self._listing.add_result(work, row, part, position):
            self._names.reserve(row["name"])
        if work and self._note_if_current(row, work, origin):
            return
        if self._exists("inputs WHERE work = ? AND origin = ?", work, origin):
            self._edit(part, position, is_removed=True)
        elif origin and row["row"] is not None:
            # Its manifest no longer lists it. The result stays, but its number is now another row's.
            self._edit(part, position, is_removed=False)

    def name_remaining(self) -> None:
        query = "SELECT id, item, name FROM work WHERE NOT is_finished ORDER BY is_later, id"
        for work, pickled, name in self._database.execute(query):
            self._folder.renew_lock()
            name = name or self._names.assign(pickle.loads(pickled))
            self._database.execute("UPDATE work SET name = ? WHERE id = ?", [name, work])
            self._files.delete(name)

    def _work_of_missing_file(self, row: Row) -> int | None:
        """A file that has gone since its row was made keeps that row, and gets no failed one."""
        _, plus, digest = row["version"].partition("+")
        work = self._listing.find_work(row["source"], f"{MISSING}{plus}{digest}")
        self._database.execute("UPDATE work SET is_finished = 1 WHERE id = ?", [work])
        return work

    def _is_outdated(self, row: Row, origin: int | None) -> bool:
        """For a row that no input asks for."""
        source = row["source"]
        if source:
            stored, _, _ = row["version"].partition("+")
            found = self._database.execute("SELECT version FROM work WHERE source = ? LIMIT 1", [source]).fetchone()
            current = found[0].partition("+")[0] if found else stored
            # A file that is missing may only be on a disk that is not mounted.
            if found and current == MISSING:
                return False
            if current != stored:
                return True
        if not origin:
            return False
        was_inside_origin = source in ("", row["origin"]) or is_embedded_in(source, row["origin"])
        query = "work CROSS JOIN inputs ON inputs.work = work.id WHERE source = ? AND origin = ?"
        # If its manifest still lists its file, then the row's prompt or columns have changed.
        return was_inside_origin or self._exists(query, source, origin)

    def _note_if_current(self, row: Row, work: int, origin: int | None) -> bool:
        page = NONE if row.get("page") is None else row["page"]
        number = NONE if row["row"] is None else row["row"]
        insert = """
            INSERT OR IGNORE INTO current
            SELECT id, ? FROM inputs WHERE work = ? AND origin = ? AND row = ? AND row_version IS ?
        """
        return bool(self._database.execute(insert, [page, work, origin, number, row["row_version"]]).rowcount)

    def _exists(self, query: str, *values: object) -> bool:
        return bool(self._database.execute(f"SELECT 1 FROM {query} LIMIT 1", values).fetchone())

    def _edit(self, part: str, position: int, is_removed: bool) -> None:
        self._database.execute("INSERT INTO edits VALUES (?, ?, ?)", [part, position, is_removed])


def _own_columns(folder: JobFolder, listing: Listing) -> pa.Schema:
    """Those that the stored rows have, and those of the manifests."""
    columns = ColumnTypes()
    for field in folder.stored_own_columns:
        columns.add(field.name, field.type)
    for name, data_type in listing.column_types.types.items():
        columns.add(listing.output_names[name], data_type)
    return pa.schema(columns.types)


def _copies(folder: JobFolder, listing: Listing) -> Iterator[Row]:
    """The rows that the inputs lack, and whose results are stored."""
    query = """
        SELECT part, position, origin, row, row_version, cells FROM results JOIN inputs USING (work)
        WHERE NOT EXISTS (SELECT 1 FROM current WHERE input = inputs.id AND current.page = results.page)
        ORDER BY part, position
    """
    for part, in_part in groupby(listing.database.execute(query), itemgetter(0)):
        table = folder.read(part, folder.job_columns.names)
        for position, copies in groupby(in_part, itemgetter(1)):
            (result,) = table.slice(position, 1).to_pylist()
            yield from (result | listing.input_columns(*copy[2:]) for copy in copies)
