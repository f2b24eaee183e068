"""The jobs' Python API, from a Ray dataset to a Ray dataset."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset
from ray.data.expressions import col

from graphs.jobs.actors import with_work
from graphs.jobs.command import RunOptions, run_items
from graphs.jobs.dataset_items import ORIGIN, is_text, stored_items, table_items
from graphs.jobs.documents import DOCUMENT_COLUMNS, DOCUMENT_ID, GatherPages, ParseKeepingFile
from graphs.jobs.job import ConfiguredJob, caption_job, parse_job
from graphs.jobs.pipeline import TASK_OPTIONS, run_stages
from graphs.local_models import LocalAnnotator
from triptych.documents.types import Mode
from triptych.documents.whole.builder import Exports
from triptych.errors import JobError
from triptych.jobs.items import Item
from triptych.jobs.job import Job
from triptych.jobs.storage import to_uri
from triptych.jobs.tables import MEDIA_COLUMNS, PROMPT, column_key
from triptych.jobs.work import Work
from triptych.types import Detail

_BLOCK_ROWS = 4


def caption(
    dataset: Dataset,
    model: str | None = None,
    *,
    config: str | Path | None = None,
    column: str | None = None,
    prompt: str | None = None,
    detail: Detail = "auto",
    schema: dict[str, Any] | None = None,
    max_tokens: int = 256,
    url: str | None = None,
    output: str | Path | None = None,
    retry_failed: bool = False,
    skip_unreachable: bool = False,
) -> Dataset:
    """Adds `status`, `error`, `caption` and `finish_reason` to each row. A row's own `prompt` overrides this one.

    `column` has paths, URLs, bytes or pixel arrays. `model` is a name in the `config` file, a hub id or a folder.
    With `url`, it is a model of that running server.
    Without `output`, the result is lazy. With it, the job runs now, and resumes in that folder as the command does.
    """
    configured = caption_job(config, model, prompt, detail, schema, max_tokens, str(output) if output else None, url)
    if output:
        return _run_in_folder(dataset, configured, column, output, RunOptions(retry_failed, skip_unreachable))
    return _run(dataset, configured, column)


def parse(
    dataset: Dataset,
    model: str | None = None,
    *,
    config: str | Path | None = None,
    column: str | None = None,
    max_tokens: int | None = None,
    mode: Mode = "auto",
    include_document: bool = False,
    chunk_tokens: int | None = None,
    schema: dict[str, Any] | None = None,
    describe_figures: bool = False,
    figure_schema: dict[str, Any] | None = None,
    annotation_model: str | None = None,
    searchable_pdf: bool = False,
    output: str | Path | None = None,
    retry_failed: bool = False,
    skip_unreachable: bool = False,
) -> Dataset:
    """Gives a row for each page, in any order, with `status`, `error`, `page`, `markdown` and more.

    `mode` is as for /v1/ocr, and the other arguments as for `caption`. A `column` of bytes or pixels is not copied to
    the pages. With any argument from `include_document` to `searchable_pdf`, there is a row for each document instead,
    or with `output`, each document's files are in that folder.
    """
    configured = parse_job(config, model, max_tokens, mode)
    exports = Exports(chunk_tokens, schema, describe_figures, figure_schema, annotation_model, searchable_pdf)
    if output:
        config_file = Path(config) if config else None
        options = RunOptions(retry_failed, skip_unreachable, document_exports=exports, config_file=config_file)
        return _run_in_folder(dataset, configured, column, output, options)
    if not include_document and exports == Exports():
        return _run(dataset, configured, column)
    names = dataset.columns()
    if not names:
        return dataset
    _check_free([*DOCUMENT_COLUMNS, *configured.job.later_columns], names)
    limits = configured.job.limits
    config = config and Path(config).absolute()
    # A notebook's own thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, LocalAnnotator(config, exports, limits).check()).result()
    if searchable_pdf:
        arguments = {each.name: getattr(configured.job, each.name) for each in fields(ParseKeepingFile) if each.init}
        configured = replace(configured, job=ParseKeepingFile(**arguments))
    pages = _run(dataset.map_batches(_add_document_ids, **TASK_OPTIONS), configured, column, names)
    num_gpus = 0
    if exports.annotates and ray.cluster_resources().get("GPU"):
        # The parser must be done with its GPUs, or each model could wait for the other's.
        pages = pages.materialize()
        num_gpus = 1
    return pages.groupby(DOCUMENT_ID).map_groups(
        GatherPages,
        fn_constructor_args=[config, exports, limits],
        compute=ActorPoolStrategy(size=1),
        batch_format="pyarrow",
        num_cpus=0,
        num_gpus=num_gpus,
    )


def _add_document_ids(table: pa.Table) -> pa.Table:
    return table.append_column(DOCUMENT_ID, pa.array([secrets.token_hex(16) for _ in range(len(table))], pa.string()))


def _check_free(ours: Iterable[str], names: list[str]) -> None:
    if taken := [name for name in ours if name in names]:
        raise JobError(f"the dataset already has the column {taken[0]}; rename it first")


def _media_column(job: Job, column: str | None, names: list[str]) -> str | None:
    """It is None for a dataset of text, which a caption job answers without media."""
    candidates = [column] if column else MEDIA_COLUMNS
    found = next((name for name in candidates if name in names), None)
    has_template = not set(map(column_key, job.used_columns)).isdisjoint(map(column_key, names))
    has_text = job.takes_prompts and (PROMPT in names or has_template)
    if not found and (column or not has_text):
        raise JobError(f"set column to the one with the media; the dataset has {', '.join(names)}")
    if found:
        job.check_item(Item(f"the column {found}"))
    return found


def _run(dataset: Dataset, configured: ConfiguredJob, column: str | None, names: list[str] | None = None) -> Dataset:
    if not ray.is_initialized():
        ray.init()
    names = names or dataset.columns()
    if not names:
        return dataset
    job = configured.job
    column = _media_column(job, column, names)
    # A dataset may have its own column with the name of one that a later release added. It keeps its own.
    _check_free(set(job.result_schema().names) - job.later_columns, names)
    add_work = partial(_add_work, job=job, column=column, folder=str(Path.cwd()))
    return run_stages(dataset.map_batches(add_work, **TASK_OPTIONS), configured, _BLOCK_ROWS)


def _run_in_folder(
    dataset: Dataset, configured: ConfiguredJob, column: str | None, output: str | Path, options: RunOptions
) -> Dataset:
    """Does the rows that the folder lacks, and returns the folder's rows for this dataset."""
    if not ray.is_initialized():
        ray.init()
    names = dataset.columns()
    if not names:
        return dataset
    uri = to_uri(str(output))
    items = stored_items(dataset, configured.job, _media_column(configured.job, column, names))
    run_items(configured, items, {}, uri, options, nullcontext)
    return ray.data.read_parquet(f"{uri}/data").filter(expr=(col("origin") == ORIGIN) & col("row").is_not_null())


def _add_work(table: pa.Table, job: Job, column: str | None, folder: str) -> pa.Table:
    work = []
    for item in table_items(table, job, column, folder):
        content = item.data or repr((item.prompt, item.columns)).encode(errors="replace")
        work.append(Work(item.source or hashlib.sha256(content).hexdigest(), item))
    table = with_work(table, work)
    # A document's bytes would otherwise be copied to the result of each of its pages.
    return table.drop_columns([column]) if job.has_pages and not is_text(table[column].type) else table
