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
        """The schemas that a value may have, other than null, with references followed."""
        if "$ref" in schema:
            return self.choices(self.definitions[schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return [choice for each in schema["anyOf"] for choice in self.choices(each)]
        return [] if schema.get("type") == "null" else [schema]

    def takes_json(self, parameter: str) -> bool:
        """Whether the parameter takes only lists and objects."""
        choices = self.choices(self.request["properties"][parameter])
        return all(choice.get("type") in ("array", "object") for choice in choices)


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
