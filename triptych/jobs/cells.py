"""A manifest's own columns in a job's output: their names, and one type for each that holds all its values."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa

from triptych.jobs.items import Item

CONVERSION_ERRORS = pa.ArrowException, OverflowError, TypeError, ValueError
# A float holds every integer up to this one.
_MAX_EXACT = 2**53


class ColumnTypes:
    """A column whose values fit no one type, such as JSON's 7 and "seven", becomes text."""

    def __init__(self) -> None:
        self.types: dict[str, pa.DataType] = {}
        self._have_long_integers: set[str] = set()

    def add_items(self, items: Sequence[Item]) -> None:
        """The items are all from one manifest."""
        columns: defaultdict[str, list[Any]] = defaultdict(list)
        for item in items:
            for name, value in item.cells.items():
                columns[name].append(value)
        declared = {field.name: field.type for field in items[0].cell_types or ()}
        for name, values in columns.items():
            if any(isinstance(value, int) and abs(value) > _MAX_EXACT for value in values):
                self._have_long_integers.add(name)
            self.add(name, _type_of(values, declared.get(name)))

    def add(self, name: str, data_type: pa.DataType) -> None:
        known = self.types.setdefault(name, data_type)
        if known == data_type:
            return
        try:
            schemas = [pa.schema({name: each}) for each in (known, data_type)]
            wider = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            wider = pa.string()
        would_round = pa.types.is_floating(wider) and name in self._have_long_integers
        self.types[name] = pa.string() if would_round else wider


def _type_of(values: list[Any], declared: pa.DataType | None) -> pa.DataType:
    if declared and pa.types.is_dictionary(declared):
        declared = declared.value_type
    if are_mixed(values):
        return pa.string()
    try:
        data_type = pa.array(values, declared).type
    except CONVERSION_ERRORS:
        return pa.string()
    # Parquet cannot store an object that has no keys.
    return pa.string() if "struct<>" in str(data_type) else data_type


def are_mixed(values: list[Any]) -> bool:
    """Among mixed values, Arrow would take a Boolean for a number, or a string for a list of letters."""
    classes = set(map(type, values)) - {type(None)}
    return len(classes) > 1 and classes != {int, float}


def as_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, data_type)
    except CONVERSION_ERRORS:
        if data_type != pa.string():
            raise
    return pa.array([None if value is None else as_text(value) for value in values], data_type)


def as_text(value: Any) -> str:
    """Numbers, lists and objects are written as in JSON."""
    is_json = isinstance(value, int | float | list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode()


def output_names(names: Collection[str], reserved: Iterable[str]) -> dict[str, str]:
    """A column with a `reserved` name, in any letter case, gets the suffix `_input`. Spark and DuckDB ignore case."""
    taken = {name.casefold() for name in reserved}
    renamed: dict[str, str] = {}
    for name in names:
        new = as_text(name)
        while new.casefold() in taken or (new != name and (new in names or new in renamed.values())):
            new += "_input"
        renamed[name] = new
    return renamed
