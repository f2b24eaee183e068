"""Reads a tool's JSON schema, for the formats in which arguments are not JSON and llguidance cannot read it for us."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

# A schema with exactly one `type`, and without `$ref`, `allOf`, `anyOf`, `oneOf` or `enum`. It may have a `const`.
Branch = dict[str, Any]

_TYPES_BY_CLASS = {
    str: "string", float: "number", int: "integer", bool: "boolean", type(None): "null", dict: "object", list: "array",
}  # fmt: skip
ALL_TYPES = frozenset(_TYPES_BY_CLASS.values())
# The keywords that restrict a value of each type.
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Combinations of `allOf` and `anyOf` multiply, so a short schema can have very many branches.
_MAX_STEPS = 300_000


class UnsupportedSchema(Exception):
    pass


@contextmanager
def reading_schema() -> Iterator[None]:
    """A request's schema is any JSON, so a keyword may have a value of the wrong shape."""
    try:
        yield
    except RecursionError as error:
        raise UnsupportedSchema("it is nested too deeply, or is defined as itself") from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UnsupportedSchema(f"it is malformed ({error!r})") from error


class Schema:
    def __init__(self, root: dict[str, Any], lenient: bool) -> None:
        """With `lenient`, a keyword that cannot be enforced is ignored."""
        self.root = root
        self.lenient = lenient
        self._steps = 0

    def cannot_enforce(self, what: str) -> None:
        if not self.lenient:
            raise UnsupportedSchema(f"{what} cannot be enforced in this model's format for calls")

    def arguments(self) -> list[Branch]:
        """The branches of the whole schema, which are all objects."""
        return self.branches(self.root | {"type": "object"})

    def branches(self, schema: Any) -> list[Branch]:
        """A value satisfies `schema` if it satisfies any of these. `oneOf` is read as `anyOf`."""
        if schema is False:
            return []
        schema = {} if schema is True else schema
        branches = _own_branches(schema)
        self._count(len(branches) + 1)
        if "$ref" in schema:
            branches = self._intersect(branches, self.branches(self._target(schema["$ref"])))
        for part in schema.get("allOf", ()):
            branches = self._intersect(branches, self.branches(part))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                branches = self._intersect(branches, [b for part in schema[key] for b in self.branches(part)])
        return branches

    def members(self, branch: Branch) -> list[tuple[str, Any, bool]]:
        """The name and schema of each property that an object may have, and whether it must."""
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if branch.get(keyword):
                self.cannot_enforce(keyword)
        required = dict.fromkeys(branch.get("required", ()))
        members = [(key, _property(branch, key), key in required) for key in branch.get("properties", {}) | required]
        return [(key, schema, must) for key, schema, must in members if must or self.branches(schema)]

    def standalone(self, branches: list[Branch]) -> dict[str, Any]:
        """A schema for llguidance, which holds all that the branches refer to."""
        schema: dict[str, Any] = _moved_references({"anyOf": branches})
        if schema != {"anyOf": branches}:
            schema["$defs"] = {"root": _moved_references({k: v for k, v in self.root.items() if k != "$id"})}
        return schema

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        if start != "#":
            raise UnsupportedSchema(f"the $ref '{reference}' is not a path within the schema")
        target: Any = self.root
        for step in path:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise UnsupportedSchema("it is too complex")

    def _intersect(self, first: list[Branch], second: list[Branch]) -> list[Branch]:
        self._count(len(first) * len(second))
        return [merged for a in first for b in second if (merged := self._merge(a, b))]

    def _merge(self, a: Branch, b: Branch) -> Branch | None:
        """The branch whose values satisfy both, if there can be any."""
        types = {a["type"], b["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        if "const" in a and "const" in b and a["const"] != b["const"]:
            return None
        merged = a | b | {"type": "integer" if len(types) > 1 else a["type"]}
        for key in a.keys() & b.keys() - {"type", "const", "properties"}:
            if a[key] == b[key]:
                continue
            if key in _LOWER_BOUNDS:
                merged[key] = max(a[key], b[key])
            elif key in _UPPER_BOUNDS:
                merged[key] = min(a[key], b[key])
            elif key == "required":
                merged[key] = list(dict.fromkeys(a[key] + b[key]))
            elif key in ("items", "additionalProperties"):
                merged[key] = _both(a[key], b[key])
            else:
                self.cannot_enforce(f"more than one {key} for a value")
        if keys := a.get("properties", {}) | b.get("properties", {}):
            merged["properties"] = {key: _both(_property(a, key), _property(b, key)) for key in keys}
        return merged


def _own_branches(schema: dict[str, Any]) -> list[Branch]:
    """Splits a schema by its `type`, `enum` and `const`."""
    types = schema.get("type", sorted(ALL_TYPES - {"integer"}))
    types = [types] if isinstance(types, str) else types
    if unknown := set(types) - ALL_TYPES:
        raise UnsupportedSchema(f"it has the unknown type '{min(unknown)}'")
    branches = {name: {"type": name} | {k: schema[k] for k in _KEYWORDS.get(name, ()) if k in schema} for name in types}
    if "const" not in schema and "enum" not in schema:
        return list(branches.values())
    if "number" in branches:
        branches["integer"] = branches["number"] | {"type": "integer"}
    values = [schema["const"]] if "const" in schema else schema["enum"]
    return [branches[name] | {"const": v} for v in values if (name := _TYPES_BY_CLASS[type(v)]) in branches]


def _property(branch: Branch, key: str) -> Any:
    return branch.get("properties", {}).get(key, branch.get("additionalProperties", True))


def _both(a: Any, b: Any) -> Any:
    if a is True or b is True:
        return b if a is True else a
    return {"allOf": [a, b]}


def _moved_references(value: Any) -> Any:
    """Points each `$ref` at the same place under $defs/root."""
    if isinstance(value, list):
        return list(map(_moved_references, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved_references(item) for key, item in value.items()}
    if isinstance(value.get("$ref"), str):
        moved["$ref"] = value["$ref"].replace("#", "#/$defs/root", 1)
    return moved
