"""Runs a job on an output folder: finds the inputs that have no rows there, does those, and writes the exports."""

import asyncio
import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import ray

from deployments.ray_private import inline_actor_arguments
from graphs.jobs.driver import write_results
from graphs.jobs.job import ConfiguredJob, without_model_for
from graphs.jobs.progress import console, note_unknown_placeholders, summarise
from graphs.jobs.unreachable import UnreachableUrls
from graphs.local_models import LocalAnnotator
from graphs.ray_start import start_ray
from triptych.documents.job_files import DocumentWriter, change_exports, stored_exports, with_given
from triptych.documents.whole.builder import Exports
from triptych.jobs import storage
from triptych.jobs.exports import export, write_skipped
from triptych.jobs.folder import JobFolder
from triptych.jobs.inputs import Inputs
from triptych.jobs.items import Item
from triptych.jobs.listing import Listing
from triptych.jobs.lock import locked
from triptych.jobs.resume import resume


@dataclass(frozen=True)
class RunOptions:
    """What a run may change without changing any result."""

    retry_failed: bool = False
    skip_unreachable: bool = False
    export_formats: Sequence[str] = ()
    drop_truncated: bool = False
    # A parse job's exports, whose chat model is in `config_file`.
    document_exports: Exports = field(default_factory=Exports)
    config_file: Path | None = None


def run(configured: ConfiguredJob, paths: Sequence[str], output: str, options: RunOptions | None = None) -> None:
    """Runs the job as a command, which starts or joins Ray only if there is work to do."""
    job = configured.job
    uri = storage.to_uri(output)
    inputs = Inputs(job, uri, job.limits.max_body_bytes)
    run_items(configured, inputs.items(paths), inputs.skipped, uri, options or RunOptions(), _connected_to_ray)


def run_items(
    configured: ConfiguredJob,
    items: Iterable[Item],
    skipped: Mapping[str, str],
    uri: str,
    options: RunOptions,
    connected_to_ray: Callable[[], AbstractContextManager[object]],
) -> None:
    """`skipped` is read once all of the `items` have been."""
    job = configured.job
    unreachable = UnreachableUrls(options.skip_unreachable)
    with locked(uri) as renew_lock:
        folder = JobFolder(uri, job, job.settings, renew_lock)
        with console.status("Listing the inputs"):
            listing = Listing(folder, items)
            rows_before = resume(folder, listing, options.retry_failed)
        note_unknown_placeholders(job, listing.output_names)
        has_work = listing.count_remaining() > 0
        write_skipped(folder, skipped)
        open_documents = None
        documents = None
        if job.has_pages:
            stored = stored_exports(uri)
            wanted = with_given(stored, options.document_exports)
            annotator = LocalAnnotator(options.config_file, wanted, job.limits)
            if has_work or wanted != stored:
                asyncio.run(annotator.check())
            if wanted != stored:
                change_exports(folder, wanted)
            open_documents = partial(DocumentWriter, folder, wanted, annotator, job.limits)
            # Slow exports would hold up the commits, and the chat model needs the parser's memory. So those wait.
            documents = None if wanted.annotates or wanted.searchable_pdf else open_documents()
        if has_work:
            configured = without_model_for(listing.remaining(), configured)
            with connected_to_ray():
                write_results(configured, listing, folder, documents, unreachable)
        if open_documents and not documents:
            with console.status("Writing the documents"):
                documents = open_documents()
                documents.loop.run_until_complete(annotator.aclose())
        problems = documents.problems if documents else []
        for file_format in options.export_formats:
            with console.status(f"Exporting {file_format}"):
                problems += export(folder, file_format, options.drop_truncated)
        summarise(folder, folder.total - rows_before, skipped, problems)
        unreachable.check()


@contextmanager
def _connected_to_ray() -> Iterator[None]:
    """Joins the cluster that RAY_ADDRESS names, as under `ray job submit`, or else starts one on this machine."""
    address = os.environ.get("RAY_ADDRESS")
    # Ray warns on the terminal once it has four times this many workers, which on two cores a job may have.
    os.environ.setdefault("RAY_worker_maximum_startup_concurrency", str(max(os.cpu_count() or 1, 8)))
    try:
        with console.status("Joining Ray" if address else "Starting Ray"):
            start_ray(address or "local")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _configure_ray_data()
        yield
    finally:
        # This ends only what ray.init started, and never a cluster that the job has joined.
        ray.shutdown()


def _configure_ray_data() -> None:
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
