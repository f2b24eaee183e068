"""A job's output folder. The rows in data/ are the only record of what is done. The rest is derived."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.cells import as_array
from triptych.jobs.job import Job, Row
from triptych.jobs.scratch import ScratchMap

# Version 1 had one row for equal inputs, with no row number and none of the manifest's columns.
FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)
_SCRATCH = ".triptych-drafts"
_CONCURRENT_READS = 16
_PART_ROWS = 10_000
# The row's number in its manifest, and a digest of its cells there.
_ROW_COLUMNS = pa.schema({"row": pa.int64(), "row_version": pa.string()})


class JobFolder:
    """`renew_lock` is the function that `locked` gives.

    A row has the `job_columns`, and then the manifests' `own_columns`. `counts` has the rows by status, and under
    "truncated" and "text_only", once `scan` has run.
    """

    def __init__(self, uri: str, job: Job, settings: dict[str, Any], renew_lock: Callable[[], None]) -> None:
        self.uri = uri
        self.job = job
        self.renew_lock = renew_lock
        self.counts: Counter[str] = Counter()
        self.job_columns = pa.unify_schemas([job.input_schema(), _ROW_COLUMNS, job.result_schema()])
        self.set_own_columns(pa.schema([]))
        # Each part's schema. Readers of a dataset expect them to be equal, so `edit` rewrites a part that has another.
        self.scanned_parts: dict[str, pa.Schema] = {}
        self._settings = json.loads(json.dumps({"task": job.name, **settings}))
        self._check_settings()
        for name in storage.files_under(f"{uri}/{_SCRATCH}"):
            storage.delete(f"{uri}/{_SCRATCH}/{name}")

    @property
    def total(self) -> int:
        return self.counts["ok"] + self.counts["failed"]

    def set_own_columns(self, columns: pa.Schema) -> None:
        self.own_columns = columns
        self._schema = pa.schema([*self.job_columns, *columns])

    @property
    def stored_own_columns(self) -> Iterator[pa.Field]:
        """A column comes once for each schema that the scanned parts have."""
        for schema in dict.fromkeys(self.scanned_parts.values()):
            yield from (field for field in schema if field.name not in self.job_columns.names)

    def scan(self, columns: list[str]) -> Iterator[tuple[str, pa.Table]]:
        """Gives each part's name and `columns`, and takes stock of the folder. It is run once, before any commit."""
        schemas: dict[pa.Schema, pa.Schema] = {}
        counted = [name for name in ("source", "status", "finish_reason") if name in self.job_columns.names]
        for part, schema, table in self._tables(list(dict.fromkeys(columns + counted))):
            self.scanned_parts[part] = schemas.setdefault(schema, schema)
            self.counts += _count(table)
            yield part, table.select(columns)

    def rows(self, columns: list[str] | None = None) -> Iterator[Row]:
        for _, _, table in self._tables(columns or self._schema.names):
            yield from table.to_pylist()

    def rows_in_order(self, key: Callable[[Row], str] = lambda row: "") -> Iterator[Row]:
        """By `key`, and then by manifest and row number, or else by source."""
        rows = ScratchMap[Row]()
        for position, row in enumerate(self.rows()):
            rows[f"{key(row)}\0{row['origin']}\0{row['row'] or 0:020}{row['source']}\0{position}"] = row
        for row in rows.values():
            self.renew_lock()
            yield row

    def read(self, part: str, columns: list[str]) -> pa.Table:
        _, _, table = self._read(part, columns)
        return table

    def edit(self, part: str, removed: Set[int], unnumbered: Set[int] = frozenset()) -> None:
        """Removes the rows at some positions of a scanned part, and clears the `row` of others, atomically."""
        if not removed and not unnumbered and self.scanned_parts[part] == self._schema:
            return
        table = self.read(part, self._schema.names)
        numbers = [None if position in unnumbered else row for position, row in enumerate(table["row"].to_pylist())]
        table = table.set_column(self._schema.get_field_index("row"), "row", pa.array(numbers, pa.int64()))
        kept = table.filter([position not in removed for position in range(len(table))])
        if len(kept):
            self._write_table(part, kept)
        else:
            self.delete(part)
        self.counts -= _count(table) - _count(kept)

    def commit(self, rows: Iterable[Row]) -> None:
        remaining = iter(rows)
        while chunk := list(islice(remaining, _PART_ROWS)):
            columns = [as_array([row.get(field.name) for row in chunk], field.type) for field in self._schema]
            table = pa.Table.from_arrays(columns, schema=self._schema)
            self._write_table(f"data/part-{time.time_ns()}-{secrets.token_hex(4)}.parquet", table)
            self.counts += _count(table)
            self.save_summary()

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        self.renew_lock()
        storage.write(f"{self.uri}/{name}", data, f"{self.uri}/{_SCRATCH}", durable)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """For a file that is too large to hold in memory."""
        with storage.create(f"{self.uri}/{name}", f"{self.uri}/{_SCRATCH}") as file:
            yield file
            self.renew_lock()

    def write_many(self, files: Iterable[tuple[str, bytes]], durable: bool = True) -> None:
        """Writes pairs of a name and its content concurrently, with a bounded number in memory."""

        def write(file: tuple[str, bytes]) -> None:
            name, data = file
            storage.write(f"{self.uri}/{name}", data, f"{self.uri}/{_SCRATCH}", durable)

        remaining = iter(files)
        with ThreadPoolExecutor(storage.MAX_CONCURRENT_REQUESTS) as pool:
            while chunk := list(islice(remaining, 4 * storage.MAX_CONCURRENT_REQUESTS)):
                self.renew_lock()
                list(pool.map(write, chunk))

    def delete(self, name: str) -> None:
        self.renew_lock()
        storage.delete(f"{self.uri}/{name}")

    def _tables(self, columns: list[str]) -> Iterator[tuple[str, pa.Schema, pa.Table]]:
        parts = iter(_parts(self.uri))
        # A local disk gains nothing from concurrent reads, which take memory.
        concurrency = _CONCURRENT_READS if self.uri.startswith(storage.S3) else 1
        with ThreadPoolExecutor(concurrency) as pool:
            while some := list(islice(parts, concurrency)):
                self.renew_lock()
                yield from pool.map(partial(self._read, columns=columns), some)

    def _read(self, part: str, columns: list[str]) -> tuple[str, pa.Schema, pa.Table]:
        """Returns the part's name, its stored schema, and `columns` in the types that they have now."""
        may_lack = {*self.job.later_columns, *_ROW_COLUMNS.names, *self.own_columns.names}
        try:
            with storage.open_file(f"{self.uri}/{part}") as file:
                parquet = pq.ParquetFile(file, pre_buffer=False)
                table = parquet.read(columns, use_threads=False)
            fields = [self._schema.field(name) for name in columns]
            arrays = []
            for field in fields:
                if field.name not in table.column_names and field.name in may_lack:
                    arrays.append(pa.nulls(len(table), field.type))
                elif table[field.name].type == field.type:
                    arrays.append(table[field.name])
                else:
                    arrays.append(as_array(table[field.name].to_pylist(), field.type))
            return part, parquet.schema_arrow, pa.Table.from_arrays(arrays, schema=pa.schema(fields))
        except (pa.ArrowException, KeyError) as error:
            raise JobError(f"{self.uri}/{part} is damaged ({error}). Delete it to have its rows redone") from None

    def _write_table(self, name: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd")
        self.write(name, sink.getvalue().to_pybytes())

    def save_summary(self) -> None:
        counts = {"rows": self.total, "ok": self.counts["ok"], "failed": self.counts["failed"]}
        summary = {"format_version": FORMAT_VERSION, "settings": self._settings, "counts": counts}
        self.write("job.json", json.dumps(summary, indent=2).encode() + b"\n")

    def _check_settings(self) -> None:
        """A folder that has no rows yet accepts any settings."""
        stored = stored_settings(self.uri, type(self.job))
        if stored is None:
            return
        changed = [key for key in self._settings if not _is_same(stored.get(key), self._settings[key])]
        changes = [f"{key} was {stored.get(key)!r}, and is now {self._settings[key]!r}" for key in changed]
        if changes:
            # If the kind of job or its mode differs, its other settings are beside the point.
            listed = changes[0] if changed[0] in ("task", "mode") else "; ".join(changes)
            raise JobError(f"{self.uri} holds a job with other settings: {listed}. Choose another --output")


def _is_same(stored: Any, current: Any, levels: int = 2) -> bool:
    """An older folder lacks the settings that are None by default. A pipeline has them by model, two levels down."""
    if not (levels and isinstance(stored, dict) and isinstance(current, dict)):
        return bool(stored == current)
    return all(_is_same(stored.get(key), current.get(key), levels - 1) for key in stored.keys() | current.keys())


def stored_settings(uri: str, job_type: type[Job]) -> dict[str, Any] | None:
    """The settings that a folder's rows were made with. It is None if the folder has no rows."""
    if not _parts(uri):
        return None
    try:
        summary = json.loads(storage.read(f"{uri}/job.json"))
        version = summary["format_version"]
        if version not in _READABLE_VERSIONS:
            raise JobError(f"{uri} has format version {version}, which needs a newer Triptych")
        return {**job_type.former_settings, **summary["settings"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise JobError(f"{uri} has a data folder, but no readable job.json. Choose another --output") from None


def _count(table: pa.Table) -> Counter[str]:
    counts = Counter[str](table["status"].to_pylist())
    counts["text_only"] = table["source"].to_pylist().count("")
    if "finish_reason" in table.column_names:
        counts["truncated"] = table["finish_reason"].to_pylist().count("length")
    return counts


def _parts(uri: str) -> list[str]:
    return [f"data/{name}" for name in storage.files_under(f"{uri}/data") if name.endswith(".parquet")]
