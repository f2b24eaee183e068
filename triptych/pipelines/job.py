"""The job of `triptych run`: a row's columns are the function's arguments, and its result is a column of JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar

import pyarrow as pa

from triptych.errors import BadRequest, invalid
from triptych.graph.kind import ModelKind
from triptych.jobs.items import Item, is_url, read_file, suffix
from triptych.jobs.job import CreateFile, Job, Row, Step
from triptych.pipelines.file import File, name_in_url
from triptych.pipelines.signature import Signature
from triptych.pipelines.table import export_table

# These manifests keep each value's type, and tell an empty text from none. In the others, every cell is text.
_TYPED_MANIFESTS = (".jsonl", ".ndjson", ".parquet")


@dataclass(frozen=True)
class PipelineJob(Job):
    """`kinds` are the models and the stages that the function may use. A job on a running server has none."""

    name = "run"
    suffixes = None
    columns: ClassVar = {"result": pa.large_string(), "traceback": pa.string()}
    export_formats = ("jsonl", "csv", "parquet")

    pipeline: str
    signature: Signature
    kinds: tuple[ModelKind, ...]
    # What the results depend on, by model or stage.
    versions: Mapping[str, Any]

    @property
    def used_columns(self) -> Sequence[str]:
        return [name for name in self.signature.parameters if name not in self.signature.files]

    @property
    def file_columns(self) -> Sequence[str]:
        return self.signature.files

    @property
    def required_columns(self) -> Sequence[str]:
        return self.signature.required

    @property
    def steps(self) -> Mapping[str, Step]:
        """The function calls the stages, in any order, so a row does not flow through them."""
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        """The function's code is not among them, so that a fault can be mended and only its rows run again."""
        return {"pipeline": self.pipeline, "models": dict(self.versions)}

    def download(self) -> None:
        for kind in self.kinds:
            if kind.model.checkpoint.on_hub:
                kind.download()

    def export(self, file_format: str, rows: Iterator[Row], create: CreateFile) -> None:
        export_table(file_format, rows, self.signature, create)

    async def arguments(self, item: Item) -> dict[str, Any]:
        """The row's values, which are not validated yet. Raises `BadRequest` for a cell or a file that is at fault."""
        if item.fault:
            raise BadRequest(item.fault)
        is_typed = suffix(item.origin) in _TYPED_MANIFESTS
        values: dict[str, Any] = {}
        for name, cell in item.columns.items():
            is_empty = cell is None or (cell == "" and not is_typed)
            if is_empty and name not in self.signature.required:
                continue
            types = self.signature.types(name)
            if is_empty and "null" in types:
                values[name] = None
            else:
                values[name] = cell if is_typed or "string" in types else _json_cell(name, cell, types)
        for name, cell in item.files.items():
            files = [await self._file(item, name, each) for each in (cell if isinstance(cell, list) else [cell])]
            values[name] = files if isinstance(cell, list) or "string" not in self.signature.types(name) else files[0]
        return values

    async def _file(self, item: Item, parameter: str, location: str) -> File:
        name = name_in_url(location) if is_url(location) else PurePosixPath(location).name
        try:
            return File(await read_file(item, location, self.limits), name)
        except BadRequest as error:
            raise error.at(parameter) from None


def _json_cell(name: str, cell: str, types: set[str]) -> Any:
    """A number or a Boolean that is not JSON, such as 007 or TRUE, is left for pydantic to read."""
    try:
        return json.loads(cell)
    except (TypeError, ValueError) as error:
        if types <= {"array", "object", "null"}:
            raise invalid(name, f"a list or an object is written as JSON, and this cell is not: {error}") from None
        return cell
