"""A job's output folder. The rows in data/ are the only record of what is done. The rest is derived."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.job import Job, Row

FORMAT_VERSION = 1
_SCRATCH = ".triptych-drafts"
_CONCURRENT_READS = 16


class JobFolder:
    """`renew_lock` is the function that `locked` gives. `counts` has the rows by status, once `prune` has run."""

    def __init__(self, uri: str, job: Job, settings: dict[str, Any], renew_lock: Callable[[], None]) -> None:
        self.uri = uri
        self.job = job
        self.renew_lock = renew_lock
        self.counts: Counter[str] = Counter()
        self._schema = pa.unify_schemas([job.input_schema(), job.result_schema()])
        # The files that lack a column, because an earlier release wrote them. Readers of a dataset expect one schema.
        self._outdated: set[str] = set()
        self._settings = json.loads(json.dumps({"task": job.name, **settings}))
        self._check_settings()
        for name in storage.files_under(f"{uri}/{_SCRATCH}"):
            storage.delete(f"{uri}/{_SCRATCH}/{name}")

    def rows(self, columns: list[str] | None = None) -> Iterator[Row]:
        for _, table in self._tables(columns):
            yield from table.to_pylist()

    def prune(self, columns: list[str], keep: Callable[[Row], bool]) -> None:
        """Removes the rows that `keep` rejects, and asks it once for each. A file is replaced atomically."""
        for name, table in self._tables(["status", *columns]):
            rows = table.to_pylist()
            kept = [keep(row) for row in rows]
            self.counts.update(row["status"] for row, stays in zip(rows, kept, strict=True) if stays)
            if not any(kept):
                self.delete(name)
            elif not all(kept) or name in self._outdated:
                self._write_table(name, self._read(name, None).filter(kept))
        self._save_summary()

    def commit(self, rows: list[Row]) -> None:
        name = f"data/part-{time.time_ns()}-{secrets.token_hex(4)}.parquet"
        self._write_table(name, pa.Table.from_pylist(rows, self._schema))
        self.counts.update(row["status"] for row in rows)
        self._save_summary()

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

    def _tables(self, columns: list[str] | None) -> Iterator[tuple[str, pa.Table]]:
        parts = _parts(self.uri)
        with ThreadPoolExecutor(_CONCURRENT_READS) as pool:
            for start in range(0, len(parts), _CONCURRENT_READS):
                names = parts[start : start + _CONCURRENT_READS]
                self.renew_lock()
                yield from zip(names, pool.map(self._read, names, [columns] * len(names)), strict=True)

    def _read(self, name: str, columns: list[str] | None) -> pa.Table:
        try:
            with storage.open_file(f"{self.uri}/{name}") as file:
                parquet = pq.ParquetFile(file, pre_buffer=False)
                table = parquet.read(columns, use_threads=False)
            for column in self.job.later_columns - set(parquet.schema_arrow.names):
                self._outdated.add(name)
                table = table.append_column(
                    self._schema.field(column), pa.nulls(len(table), self._schema.field(column).type)
                )
            return table.select(columns or self._schema.names)
        except (pa.ArrowException, KeyError) as error:
            raise JobError(f"{self.uri}/{name} is damaged ({error}). Delete it to have its rows redone") from None

    def _write_table(self, name: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd")
        self.write(name, sink.getvalue().to_pybytes())

    def _save_summary(self) -> None:
        counts = {"rows": self.counts.total(), "ok": self.counts["ok"], "failed": self.counts["failed"]}
        summary = {"format_version": FORMAT_VERSION, "settings": self._settings, "counts": counts}
        self.write("job.json", json.dumps(summary, indent=2).encode() + b"\n")

    def _check_settings(self) -> None:
        """A folder that has no rows yet accepts any settings."""
        stored = stored_settings(self.uri, type(self.job))
        if stored is None:
            return
        changed = [key for key in self._settings if stored.get(key) != self._settings[key]]
        changes = [f"{key} was {stored.get(key)!r}, and is now {self._settings[key]!r}" for key in changed]
        if changes:
            # If the kind of job or its mode differs, its other settings are beside the point.
            listed = changes[0] if changed[0] in ("task", "mode") else "; ".join(changes)
            raise JobError(f"{self.uri} holds a job with other settings: {listed}. Choose another --output")


def stored_settings(uri: str, job_type: type[Job]) -> dict[str, Any] | None:
    """The settings that a folder's rows were made with. It is None if the folder has no rows."""
    if not _parts(uri):
        return None
    try:
        summary = json.loads(storage.read(f"{uri}/job.json"))
        version = summary["format_version"]
        if version != FORMAT_VERSION:
            raise JobError(f"{uri} has format version {version}, which needs a newer Triptych")
        return {**job_type.former_settings, **summary["settings"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise JobError(f"{uri} has a data folder, but no readable job.json. Choose another --output") from None


def _parts(uri: str) -> list[str]:
    return [f"data/{name}" for name in storage.files_under(f"{uri}/data") if name.endswith(".parquet")]
