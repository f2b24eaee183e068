"""Runs a job as a command: finds the inputs that have no rows in the output folder, and streams them through Ray."""

import asyncio
import logging
import os
import pickle
import queue
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from deployments.ray_private import inline_actor_arguments
from graphs.jobs.actors import with_work
from graphs.jobs.job import ConfiguredJob, without_model_for
from graphs.jobs.pipeline import TASK_OPTIONS, run_stages
from graphs.jobs.progress import Progress, console, summarise
from graphs.jobs.unreachable import UnreachableUrls
from graphs.local_models import LocalAnnotator
from graphs.ray_start import start_ray
from triptych.documents.job_files import DocumentWriter, change_exports, stored_exports, with_given
from triptych.documents.whole.builder import Exports
from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.exports import export, write_skipped
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.inputs import Inputs, with_contents
from triptych.jobs.items import Item
from triptych.jobs.lock import locked
from triptych.jobs.resume import Key, remaining_items
from triptych.jobs.work import Work

_COMMIT_SECONDS = 5
# A partition is the items that one Ray task reads, and it passes them on in tables of a few rows.
_PARTITION_ITEMS = 2048
_TABLE_ITEMS = 16

# From the pipeline's thread to the driver: finished rows, and at the end None or the error that stopped it.
Results = queue.Queue[list[Row] | BaseException | None]


def run(
    configured: ConfiguredJob,
    paths: Sequence[str],
    output: str,
    retry_failed: bool,
    exports: Sequence[str] = (),
    skip_unreachable: bool = False,
    document_exports: Exports | None = None,
    config_file: Path | None = None,
) -> None:
    """`exports` are formats. `document_exports` are a parse job's, whose chat model is in `config_file`."""
    job = configured.job
    unreachable = UnreachableUrls(skip_unreachable)
    uri = storage.to_uri(output)
    inputs = Inputs(job, uri, job.limits.max_body_bytes)
    with locked(uri) as renew_lock:
        folder = JobFolder(uri, job, job.settings, renew_lock)
        with console.status("Listing the inputs"):
            remaining = remaining_items(folder, inputs.items(paths), retry_failed)
        write_skipped(folder, inputs.skipped)
        open_documents = None
        documents = None
        if job.has_pages:
            stored = stored_exports(uri)
            wanted = with_given(stored, document_exports or Exports())
            annotator = LocalAnnotator(config_file, wanted, job.limits)
            if remaining or wanted != stored:
                asyncio.run(annotator.check())
            if wanted != stored:
                change_exports(folder, wanted)
            open_documents = partial(DocumentWriter, folder, wanted, annotator, job.limits)
            # Slow exports would hold up the commits, and the chat model needs the parser's memory. So those wait.
            documents = None if wanted.annotates or wanted.searchable_pdf else open_documents()
        rows_before = folder.counts.total()
        if remaining:
            try:
                _write_results(
                    without_model_for(remaining.values(), configured), remaining, folder, documents, unreachable
                )
            finally:
                # This ends only what ray.init started, and never a cluster that the job has joined.
                ray.shutdown()
        if open_documents and not documents:
            with console.status("Writing the documents"):
                documents = open_documents()
                documents.loop.run_until_complete(annotator.aclose())
        for file_format in exports:
            export(folder, file_format)
        summarise(folder, folder.counts.total() - rows_before, inputs.skipped, documents.problems if documents else [])
        unreachable.check()


def _write_results(
    configured: ConfiguredJob,
    remaining: dict[Key, Item],
    folder: JobFolder,
    documents: DocumentWriter | None,
    unreachable: UnreachableUrls,
) -> None:
    """The driver is the only writer. The pipeline runs in a thread, so that commits are on time even if it stalls."""
    results = Results(64)
    _start_ray()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_run_pipeline, args=(configured, list(remaining.values()), results), daemon=True).start()
    uncommitted: list[Row] = []
    next_commit = time.monotonic() + _COMMIT_SECONDS

    def commit() -> None:
        # The list is emptied first, so that an interrupted commit is not repeated by the final one.
        rows = uncommitted.copy()
        uncommitted.clear()
        if rows:
            folder.commit(rows)
        if documents:
            documents.add(rows)

    with Progress("pages" if configured.job.has_pages else "items", len(remaining)) as progress:
        try:
            while (rows := _next_rows(results)) is not None:
                for row in rows:
                    fraction = _mark_done(remaining, row)
                    if fraction and not unreachable.holds_back(row):
                        uncommitted.append(row)
                        progress.add(row, fraction)
                folder.renew_lock()
                if time.monotonic() > next_commit:
                    commit()
                    next_commit = time.monotonic() + _COMMIT_SECONDS
        finally:
            commit()
    if remaining:
        raise JobError(f"{len(remaining)} inputs changed while the job ran. Run it again")


def _next_rows(results: Results) -> list[Row] | None:
    """Returns no rows if none arrive within half a second, and None once the pipeline has ended."""
    try:
        result = results.get(timeout=0.5)
    except queue.Empty:
        return []
    if isinstance(result, BaseException):
        raise _as_job_error(result)
    return result


def _mark_done(remaining: dict[Key, Item], row: Row) -> float:
    """Returns the fraction of its item that the row is, or 0 if a retried task has already delivered the row."""
    key = (row["source"], row["version"])
    page = row.get("page")
    item = remaining.get(key)
    if not item or page in item.done_pages:
        return 0
    if page is not None:
        item.done_pages |= {page}
    if page is None or len(item.done_pages) == row["pages"]:
        del remaining[key]
    return 1 / (row.get("pages") or 1)


def _start_ray() -> None:
    """Joins the cluster that RAY_ADDRESS names, as under `ray job submit`, or else starts one on this machine."""
    address = os.environ.get("RAY_ADDRESS")
    # Ray warns on the terminal once it has four times this many workers, which on two cores a job may have.
    os.environ.setdefault("RAY_worker_maximum_startup_concurrency", str(max(os.cpu_count() or 1, 8)))
    with console.status("Joining Ray" if address else "Starting Ray"):
        start_ray(address or "local")
    inline_actor_arguments()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # A slow model may go longer than any limit between two results.
    context.execution_no_progress_timeout_s = -1
    # Ray warns if a pool has more actors than inputs, but one long document is a single input that feeds them all.
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")
    for handler in logging.getLogger("ray.data").handlers:
        if type(handler).__name__ != "SessionFileHandler":
            handler.setLevel(logging.CRITICAL)


def _run_pipeline(configured: ConfiguredJob, items: list[Item], results: Results) -> None:
    job = configured.job
    try:
        job.download()
        tables = [pa.table({"items": pa.array([pickle.dumps(each)], pa.large_binary())}) for each in _partitions(items)]
        # Small blocks reach the output sooner, and large ones cost less for each row.
        block_rows = 4 if ray.cluster_resources().get("GPU") else 1
        if not job.has_pages:
            block_rows = min(max(len(items) // 256, block_rows), 16)
        del items
        read = partial(_read_partitions, schema=job.input_schema())
        rows = ray.data.from_arrow(tables).map_batches(read, **TASK_OPTIONS)
        finished: Any = run_stages(rows, configured, block_rows)
        for table in finished.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            results.put(table.to_pylist())
        results.put(None)
    except BaseException as error:
        results.put(error)


def _partitions(items: list[Item]) -> Iterator[list[Item]]:
    """The items that are embedded in one file stay together, so that the file is read once."""

    def container_of(item: Item) -> str:
        return item.origin if item.is_embedded else ""

    for container, group in groupby(sorted(items, key=container_of), container_of):
        while partition := list(islice(group, None if container else _PARTITION_ITEMS)):
            yield partition


def _read_partitions(table: pa.Table, schema: pa.Schema) -> Iterator[pa.Table]:
    for partition in table["items"]:
        items = with_contents(pickle.loads(partition.as_buffer()))
        while chunk := list(islice(items, _TABLE_ITEMS)):
            rows = pa.Table.from_pylist(
                [{name: getattr(item, name) for name in schema.names} for item in chunk], schema
            )
            yield with_work(rows, (Work(f"{item.source}\n{item.version}", item) for item in chunk))


def _as_job_error(error: BaseException) -> JobError:
    """Ray's errors hold what an actor raised as the text of a traceback. This keeps only the cause."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    causes = [line.partition("JobError: ")[2] for line in lines if "JobError: " in line] or lines
    return JobError(f"{causes[-1].rstrip('.')}. What was finished is saved; run the command again to go on")
