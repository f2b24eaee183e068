"""The jobs' Python API, which takes a Ray dataset and returns a lazy one."""

import asyncio
import hashlib
import io
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from PIL import Image
from ray.data import ActorPoolStrategy, Dataset
from ray.data.block import BlockAccessor

from graphs.jobs.actors import with_work
from graphs.jobs.documents import DOCUMENT_COLUMNS, DOCUMENT_ID, GatherPages, ParseKeepingFile
from graphs.jobs.job import ConfiguredJob, caption_job, parse_job
from graphs.jobs.pipeline import TASK_OPTIONS, run_stages
from graphs.local_models import LocalAnnotator
from triptych.documents.types import Mode
from triptych.documents.whole.builder import Exports
from triptych.errors import JobError
from triptych.jobs.items import Item, is_url
from triptych.jobs.storage import S3
from triptych.jobs.tables import MEDIA_COLUMNS, PROMPT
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
) -> Dataset:
    """Adds `status`, `error`, `caption` and `finish_reason` to each row. A row's own `prompt` overrides this one.

    `column` has paths, URLs, bytes or pixel arrays. `model` is a name in the `config` file, a hub id or a folder.
    """
    return _run(dataset, caption_job(config, model, prompt, detail, schema, max_tokens), column)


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
) -> Dataset:
    """Gives a row for each page, in any order, with `status`, `error`, `page`, `markdown` and more.

    `mode` is as for /v1/ocr, and the other arguments as for `caption`. A `column` of bytes or pixels is not copied to
    the pages. With `include_document` or any argument after it, there is a row for each document instead.
    """
    configured = parse_job(config, model, max_tokens, mode)
    exports = Exports(chunk_tokens, schema, describe_figures, figure_schema, annotation_model, searchable_pdf)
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


def _run(dataset: Dataset, configured: ConfiguredJob, column: str | None, names: list[str] | None = None) -> Dataset:
    if not ray.is_initialized():
        ray.init()
    names = names or dataset.columns()
    if not names:
        return dataset
    candidates = [column] if column else MEDIA_COLUMNS
    media_column = next((name for name in candidates if name in names), None)
    if not media_column:
        raise JobError(f"set column to the one with the media; the dataset has {', '.join(names)}")
    # A dataset may have its own column with the name of one that a later release added. It keeps its own.
    _check_free(set(configured.job.result_schema().names) - configured.job.later_columns, names)
    add_work = partial(_add_work, column=media_column, has_pages=configured.job.has_pages, folder=str(Path.cwd()))
    return run_stages(dataset.map_batches(add_work, **TASK_OPTIONS), configured, _BLOCK_ROWS)


def _add_work(table: pa.Table, column: str, has_pages: bool, folder: str) -> pa.Table:
    inputs = table.select([name for name in dict.fromkeys((column, PROMPT, "path")) if name in table.column_names])
    work: list[Work] = []
    row: Any
    for row in BlockAccessor.for_block(inputs).iter_rows(public_row_format=True):
        item = _as_item(row[column], folder)
        # Bytes do not say whether they are Markdown or CSV. `read_binary_files` puts their file's name in `path`.
        item.name = row["path"] if isinstance(row.get("path"), str) else item.name
        item.prompt = row[PROMPT] if isinstance(row.get(PROMPT), str) else None
        work.append(Work(item.source or hashlib.sha256(item.data or b"").hexdigest(), item))
    table = with_work(table, work)
    # A document's bytes would otherwise be copied to the result of each of its pages.
    is_text = table[column].type in (pa.string(), pa.large_string(), pa.null())
    return table.drop_columns([column]) if has_pages and not is_text else table


def _as_item(value: Any, folder: str) -> Item:
    """A relative path is taken from `folder`, which is the driver's working directory."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if _is_pixels(value):
        file = io.BytesIO()
        Image.fromarray(value).save(file, "PNG", compress_level=0)
        value = file.getvalue()
    if isinstance(value, bytes):
        return Item("", data=value)
    if isinstance(value, str) and value:
        return Item(value if is_url(value) or value.startswith(S3) else str(Path(folder, Path(value).expanduser())))
    return Item("", fault="the row has no path, URL, bytes or uint8 pixels.")


def _is_pixels(value: Any) -> bool:
    """Whether it is a grey, RGB or RGBA image, as [height, width] or [height, width, channels]."""
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8:
        return False
    return value.ndim == 2 or value.shape[2:] in ((3,), (4,))
