"""The rows of a user's Ray dataset, as a job's items."""

import hashlib
import io
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from ray.data import Dataset
from ray.data.block import BlockAccessor

from triptych.jobs.inputs import with_digest
from triptych.jobs.items import Item, is_url
from triptych.jobs.job import Job
from triptych.jobs.manifests import with_versions
from triptych.jobs.storage import S3
from triptych.jobs.tables import PROMPT, column_key

# What an output folder has in place of a manifest's path.
ORIGIN = "dataset"


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.null())


def table_items(table: pa.Table, job: Job, column: str | None, folder: str) -> Iterator[Item]:
    """`column` has the media, if any does. A relative path is taken from `folder`, the driver's working directory."""
    by_key = {column_key(name): name for name in table.column_names}
    used = {name: by_key[column_key(name)] for name in job.used_columns if column_key(name) in by_key}
    wanted = dict.fromkeys((column, PROMPT, "path", *used.values()))
    for row in _rows(table.select([name for name in wanted if name in table.column_names])):
        value = row[column] if column else None
        item = _as_item(value, folder)
        # Bytes do not say whether they are Markdown or CSV. `read_binary_files` puts their file's name in `path`.
        item.name = row["path"] if isinstance(row.get("path"), str) else item.name
        if job.takes_prompts and isinstance(row.get(PROMPT), str):
            item.prompt = row[PROMPT] or None
        if not item.prompt:
            item.columns = {name: _plain(row[own_name]) for name, own_name in used.items()}
        if item.has_text and (value is None or (isinstance(value, str) and not value)):
            item.fault = None
        yield item


def stored_items(dataset: Dataset, job: Job, column: str | None) -> Iterator[Item]:
    """With the versions, numbers and cells that an output folder needs. Bytes are known by their digest."""
    return map(with_digest, with_versions(_numbered_items(dataset, job, column)))


def _numbered_items(dataset: Dataset, job: Job, column: str | None) -> Iterator[Item]:
    number = 0
    for table in _tables_in_order(dataset):
        holds_files = column and not is_text(table[column].type)
        own = table.drop_columns([column]) if holds_files else table
        cells = _rows(own) if own.num_columns else iter([{}] * len(table))
        for item, row in zip(table_items(table, job, column, str(Path.cwd())), cells, strict=True):
            item.name = posixpath.basename((item.name or item.source).partition("?")[0]) or str(number)
            if item.data is not None:
                item.source = f"sha256:{hashlib.sha256(item.data).hexdigest()}"
            elif item.fault:
                item.source = f"{ORIGIN}#{number}"
            item.origin = ORIGIN
            item.row = number
            item.cells = {name: _plain(value) for name, value in row.items()}
            item.cell_types = pa.schema(field for field in own.schema if not isinstance(field.type, pa.ExtensionType))
            number += 1
            yield item


def _tables_in_order(dataset: Dataset) -> Iterator[Any]:
    options = dataset.context.execution_options
    before = options.preserve_order
    options.preserve_order = True
    try:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    finally:
        options.preserve_order = before


def _rows(table: pa.Table) -> Iterator[Any]:
    return BlockAccessor.for_block(table).iter_rows(public_row_format=True)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _as_item(value: Any, folder: str) -> Item:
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
