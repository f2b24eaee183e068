"""A pipeline's parameters and result as JSON schemas. The ingress holds these, and a job may get them from a server."""

from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from triptych.errors import LoadError
from triptych.pipelines.function import PipelineFunction

Json = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    """`files` are the parameters that take a file or a list of files. If it `streams`, `result` is one event's."""

    request: Json
    result: Json
    # The schemas that those two refer to, by their names in OpenAPI's `components`.
    definitions: Json
    files: list[str]
    streams: bool

    @property
    def parameters(self) -> list[str]:
        return list(self.request.get("properties", ()))

    @property
    def required(self) -> list[str]:
        return list(self.request.get("required", ()))

    def choices(self, schema: Json) -> list[Json]:
        """The schemas that a value may have, other than null."""
        return [choice for choice in self._alternatives(schema) if choice.get("type") != "null"]

    def types(self, parameter: str) -> set[str]:
        """The JSON types that a parameter takes. One with no type counts as text."""
        return {each.get("type", "string") for each in self._alternatives(self.request["properties"][parameter])}

    def _alternatives(self, schema: Json) -> list[Json]:
        if "$ref" in schema:
            return self._alternatives(self.definitions[schema["$ref"].rpartition("/")[2]])
        members = schema.get("anyOf") or schema.get("oneOf")
        return [each for member in members for each in self._alternatives(member)] if members else [schema]


def signature_of(function: PipelineFunction) -> Signature:
    definitions: Json = {}

    def schema(annotation: Any, mode: JsonSchemaMode) -> Json:
        # Two pipelines, or a pipeline and a built-in route, may share a class name.
        prefix = f"{function.name}.{'request' if mode == 'validation' else 'result'}."
        found = TypeAdapter(annotation).json_schema(mode=mode, ref_template=f"#/components/schemas/{prefix}{{model}}")
        definitions.update({prefix + name: each for name, each in found.pop("$defs", {}).items()})
        return found

    try:
        request = schema(function.arguments, "validation")
    except PydanticUserError as error:
        raise LoadError(f"pipeline '{function.name}': {str(error).splitlines()[0]}") from error
    try:
        result = schema(function.returns, "serialization")
    except PydanticUserError:
        result = {}  # A type such as an array has no schema, but can still be written as JSON.
    return Signature(request, result, definitions, function.file_parameters, function.streams)
