"""`triptych caption` and `triptych parse`: find what is missing in the output folder, and stream it through Ray."""

import logging
import os
import pickle
import queue
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import Any

import pyarrow as pa
import ray

from deployments.ray_private import inline_actor_arguments
from graphs.jobs.actors import with_works
from graphs.jobs.job import Job
from graphs.jobs.pipeline import LIGHT, TABLES, run_stages
from graphs.jobs.progress import Progress, console, summarise
from graphs.jobs.unreachable import UnreachableUrls
from graphs.ray_start import start_ray
from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.exports import Documents, export
from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.inputs import Inputs, with_contents
from triptych.jobs.items import Item
from triptych.jobs.lock import locked
from triptych.jobs.results import ORIGINS
from triptych.jobs.resume import Key, missing
from triptych.jobs.work import Work

_COMMIT_SECONDS = 5
_UNIT_ITEMS = 2048


def run(
    job: Job,
    places: Sequence[str],
    output: str,
    retry_failed: bool,
    exports: Sequence[str] = (),
    skip_unreachable: bool = False,
) -> None:
    unreachable = UnreachableUrls(skip_unreachable)
    uri = storage.to_uri(output)
    inputs = Inputs(job.task, uri, job.config.limits.max_body_bytes)
    with locked(uri) as hold:
        folder = JobFolder(uri, job.task, job.settings, hold)
        with console.status("Listing the inputs"):
            todo = missing(folder, inputs.items(places), retry_failed)
            documents = Documents(folder) if job.task == "parse" else None
        before = folder.counts.total()
        if todo:
            try:
                _stream(job, todo, folder, documents, unreachable)
            finally:
                # This ends only what ray.init started.
                ray.shutdown()
        for kind in exports:
            export(folder, kind)
        summarise(folder, folder.counts.total() - before, inputs.skipped)
        unreachable.check()


def _stream(
    job: Job, todo: dict[Key, Item], folder: JobFolder, documents: Documents | None, unreachable: UnreachableUrls
) -> None:
    """The driver is the one writer. It commits on time, whatever the pipeline is waiting for."""
    arrivals, stop = queue.Queue[list[Row] | BaseException | None](64), threading.Event()
    _start_ray()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_produce, args=(job, list(todo.values()), arrivals), daemon=True).start()
    rows, due = list[Row](), time.monotonic() + _COMMIT_SECONDS

    def commit() -> None:
        ready, rows[:] = rows[:], []
        if ready:
            folder.commit(ready)
        if documents:
            documents.add(ready)

    with Progress(job.task, len(todo)) as progress:
        try:
            while not stop.is_set():
                with suppress(queue.Empty):
                    if isinstance(arrived := arrivals.get(timeout=0.5), BaseException):
                        raise _explained(arrived)
                    if arrived is None:
                        stop.set()
                    for row in arrived or ():
                        if (share := _tick_off(todo, row)) and not unreachable.holds_back(row):
                            rows.append(row)
                            progress.add(row, share)
                folder.hold()
                if time.monotonic() > due:
                    commit()
                    due = time.monotonic() + _COMMIT_SECONDS
        finally:
            commit()
    if todo:
        raise JobError(f"{len(todo)} inputs changed while the job ran. Run it again")


def _tick_off(todo: dict[Key, Item], row: Row) -> float:
    """The row's share of its item, or 0 if a retried task has already delivered it."""
    key, page = (row["source"], row["version"]), row.get("page")
    if not (item := todo.get(key)) or page in item.done:
        return 0
    if page is not None:
        item.done |= {page}
    if page is None or len(item.done) == row["pages"]:
        del todo[key]
    return 1 / (row.get("pages") or 1)


def _start_ray() -> None:
    """It joins the cluster that RAY_ADDRESS names, as under `ray job submit`."""
    address = os.environ.get("RAY_ADDRESS")
    with console.status("Joining Ray" if address else "Starting Ray"):
        start_ray(address or "local")
    inline_actor_arguments()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    # A slow model may go longer than any limit between two results.
    context.execution_no_progress_timeout_s = -1
    # One long document is one input for the actors that split it.
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")
    for handler in logging.getLogger("ray.data").handlers:
        if type(handler).__name__ != "SessionFileHandler":
            handler.setLevel(logging.CRITICAL)


def _produce(job: Job, items: list[Item], arrivals: queue.Queue[list[Row] | BaseException | None]) -> None:
    try:
        if job.steps.model.checkpoint.on_hub:
            job.steps.model.download()
        units = [pa.table({"unit": pa.array([pickle.dumps(unit)], pa.large_binary())}) for unit in _units(items)]
        # Small blocks reach the output sooner, and large ones cost less for each row.
        on_gpu = bool(ray.cluster_resources().get("GPU"))
        least = 4 if on_gpu else 1
        block_rows = least if job.task == "parse" else min(max(len(items) // 256, least), 16)
        del items
        rows = ray.data.from_arrow(units).map_batches(partial(_as_work, origins=ORIGINS[job.task]), **TABLES, **LIGHT)
        results: Any = run_stages(rows, job, block_rows)
        for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            arrivals.put(table.to_pylist())
        arrivals.put(None)
    except BaseException as error:
        arrivals.put(error)


def _units(items: list[Item]) -> Iterator[list[Item]]:
    """The items inside one file stay together, so that it is read once."""

    def holder(item: Item) -> str:
        return item.origin * item.inside

    for container, group in groupby(sorted(items, key=holder), holder):
        while unit := list(islice(group, None if container else _UNIT_ITEMS)):
            yield unit


def _as_work(table: pa.Table, origins: pa.Schema) -> Iterator[pa.Table]:
    for unit in table["unit"]:
        items = with_contents(pickle.loads(unit.as_buffer()))
        while part := list(islice(items, 16)):
            known = pa.Table.from_pylist(
                [{name: getattr(item, name) for name in origins.names} for item in part], origins
            )
            yield with_works(known, (Work(f"{item.source}\n{item.version}", item) for item in part))


def _explained(error: BaseException) -> JobError:
    """Ray wraps what a stage raised in its own errors, as text."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    ours = [line.partition("JobError: ")[2] for line in lines if "JobError: " in line]
    return JobError(f"{(ours or lines)[-1].rstrip('.')}. What was finished is saved; run the command again to go on")
