"""A pipeline job's rows as a table, in which each field of the function's result is a column of its own type."""

import csv
import io
import json
import pickle
import tempfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from triptych.jobs.cells import CONVERSION_ERRORS, are_mixed
from triptych.jobs.exports import escape_formula
from triptych.jobs.job import CreateFile, Row
from triptych.pipelines.signature import Json, Signature

_BATCH_ROWS = 1024
_LEFT_OUT = ("version", "row_version", "traceback")
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
# A pydantic model may refer to itself, and an Arrow type cannot.
_MAX_DEPTH = 8


def export_table(file_format: str, rows: Iterator[Row], signature: Signature, create: CreateFile) -> None:
    """Writes results.jsonl, in which the result stays one value, or results.csv or results.parquet."""
    records = (_record(row) for row in rows)
    with create(f"results.{file_format}") as file:
        if file_format == "jsonl":
            for record in records:
                file.write(_json(record).encode() + b"\n")
            return
        # The columns and their types are known only after the last row, so the rows wait on disk.
        with tempfile.TemporaryFile() as spool:
            columns = _Columns(signature)
            while batch := list(islice(records, _BATCH_ROWS)):
                flat = [columns.flatten(record) for record in batch]
                columns.add(flat)
                pickle.dump(flat, spool)
            if file_format == "csv":
                _write_csv(file, _spooled(spool), columns)
                return
            for flat in _spooled(spool):
                columns.check(flat)
            _write_parquet(file, _spooled(spool), columns)


def _record(row: Row) -> Row:
    record = {name: value for name, value in row.items() if name not in _LEFT_OUT}
    return record | {"result": row["result"] and json.loads(row["result"])}


def _json(value: Any) -> str:
    return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()


def _spooled(spool: IO[bytes]) -> Iterator[list[Row]]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)


class _Columns:
    """A column has the type that the signature declares, or else that of its values, or else it holds JSON text."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._result = {"type": "array", "items": signature.result} if signature.streams else signature.result
        choices = signature.choices(self._result)
        self._fields: Json = choices[0].get("properties", {}) if len(choices) == 1 else {}
        self._declared: dict[str, pa.DataType | None] = {}
        # None stands for JSON text.
        self.types: dict[str, pa.DataType | None] = {}

    def flatten(self, record: Row) -> Row:
        result = record.pop("result")
        if result is None:
            result = dict.fromkeys(self._fields)
        fields, schemas = (result, self._fields) if isinstance(result, dict) else ({"result": result}, None)
        taken = {name.casefold() for name in record}
        for field, value in fields.items():
            name = field
            # Spark and DuckDB ignore the letter case of a column's name.
            while name.casefold() in taken:
                name = f"result_{name}"
            record[name] = value
            taken.add(name.casefold())
            if name not in self._declared:
                self._declared[name] = self._arrow_type(self._result if schemas is None else schemas.get(field, {}))
        return record

    def add(self, rows: list[Row]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name) for row in rows]
            try:
                self.types[name] = self._widened(name, values)
            except CONVERSION_ERRORS:
                self.types[name] = None

    def check(self, rows: list[Row]) -> None:
        """A type that later rows have widened may not hold these, as a float does not hold a long integer."""
        for name, arrow_type in self.types.items():
            try:
                _array([row.get(name) for row in rows], arrow_type)
            except CONVERSION_ERRORS:
                self.types[name] = None

    def _widened(self, name: str, values: list[Any]) -> pa.DataType | None:
        so_far = self.types.get(name, pa.null())
        if so_far is None:
            return None
        declared = self._declared.get(name)
        found = _array(values, declared).type if declared else _inferred(values).type
        schemas = [pa.schema({name: so_far}), pa.schema({name: found})]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        # This raises for a type that Parquet lacks, such as that of an empty object.
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
        return schema.field(0).type

    def _arrow_type(self, schema: Json, depth: int = 0) -> pa.DataType | None:
        choices = self._signature.choices(schema)
        if len(choices) != 1 or depth > _MAX_DEPTH:
            return None
        (schema,) = choices
        if schema.get("format") == "date":
            return pa.date32()
        if schema.get("type") == "array":
            item = self._arrow_type(schema.get("items", {}), depth + 1)
            return item and pa.list_(item)
        if properties := schema.get("properties"):
            fields = {name: self._arrow_type(each, depth + 1) for name, each in properties.items()}
            return None if None in fields.values() else pa.struct(fields)
        return _SCALARS.get(str(schema.get("type")))


def _array(values: list[Any], arrow_type: pa.DataType | None) -> pa.Array:
    if arrow_type is None:
        return pa.array([None if value is None else _json(value) for value in values], pa.large_string())
    # A cast refuses to lose a value, as in 0.9 to an integer, and reads a date from text. `pa.array` does neither.
    return _inferred(values).cast(arrow_type)


def _inferred(values: list[Any]) -> pa.Array:
    if are_mixed(values):
        raise TypeError("the values have no one type")
    return pa.array(values)


def _write_parquet(file: IO[bytes], batches: Iterator[list[Row]], columns: _Columns) -> None:
    schema = pa.schema({name: each or pa.large_string() for name, each in columns.types.items()})
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for rows in batches:
            arrays = [_array([row.get(name) for row in rows], each) for name, each in columns.types.items()]
            writer.write_table(pa.table(arrays, schema=schema))


def _write_csv(file: IO[bytes], batches: Iterator[list[Row]], columns: _Columns) -> None:
    file.write(_csv_lines([list(columns.types)]))
    for rows in batches:
        file.write(_csv_lines([[row.get(name) for name in columns.types] for row in rows]))


def _csv_lines(rows: list[list[Any]]) -> bytes:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return escape_formula(value)
        return _json(value) if isinstance(value, list | dict | bytes) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode()
