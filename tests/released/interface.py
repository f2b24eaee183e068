"""The public interface as lines of text, so that a release's lines can be looked for among today's.

Each line is its parent's line and one more word. A last word `required` says that the parent must be given.
"""

import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import typer

import graphs
from cluster.planning.files import Traffic
from deployments import metrics
from graphs.cli import cli
from graphs.config import GraphConfig

ROOT = Path(graphs.__file__).parents[1]
FUNCTIONS = ["graphs.app:build", "cluster.autoscaling:policy", "graphs.jobs:caption", "graphs.jobs:parse"]


def code_lines():
    lines = {*_functions(), *_commands(), *_packaging(), *_metrics()}
    for name, model in (("config", GraphConfig), ("traffic", Traffic)):
        schema = model.model_json_schema()
        lines.update(_schema(name, schema, schema["$defs"]))
    return lines


def http_lines(openapi):
    lines = set()
    definitions = openapi["components"]["schemas"]
    for path, methods in openapi["paths"].items():
        if path.startswith(("/console", "/v1/console")):
            continue
        for method, operation in methods.items():
            # A client never sees the name of a parameter in the path.
            route = f"http {method.upper()}:{re.sub(r'{.*?}', 'ID', path)}"
            lines.add(route)
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    query = f"{route} ?{parameter['name']}"
                    lines.update(_schema(query, parameter["schema"], definitions))
                    if parameter["required"]:
                        lines.add(f"{query} required")
            for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
                lines.update(_schema(f"{route} {media_type.split('/')[1]}", body["schema"], definitions))
    return lines


def breaks(released, current):
    """Lists what has gone since the release, and what its callers would now have to add."""
    gone = {line for line in released - current if not line.endswith(" required")}
    new_requirements = {line for line in current - released if line.endswith(" required")}
    return sorted(gone | {line for line in new_requirements if line.rsplit(" ", 2)[0] in released})


def _functions():
    for name in FUNCTIONS:
        module, function = name.split(":")
        yield f"python {name}"
        parameters = inspect.signature(getattr(import_module(module), function)).parameters
        for position, parameter in enumerate(parameters.values()):
            line = f"python {name} {parameter.name}"
            yield line
            yield f"{line} required" if parameter.default is parameter.empty else f"{line} default={parameter.default}"
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                yield f"{line} position={position}"


def _commands():
    for name, command in typer.main.get_command(cli).commands.items():
        yield f"command {name}"
        for position, parameter in enumerate(command.params):
            for flag in parameter.opts if parameter.param_type_name == "option" else [f"argument{position}"]:
                line = f"command {name} {flag}"
                yield line
                yield from (f"{line} ={choice}" for choice in getattr(parameter.type, "choices", ()))
                if parameter.required:
                    yield f"{line} required"
                elif parameter.default is not None:
                    yield f"{line} default={parameter.default}"
                if parameter.multiple or parameter.nargs == -1:
                    yield f"{line} repeatable"


def _packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    yield from (f"script {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name not in ("dev", "clients"))
    yield from (f"make {name}" for name in targets if name in ("serve", "test", "install"))


def _metrics():
    for kind, names in (("histogram", metrics.HISTOGRAMS), ("gauge", metrics.GAUGES), ("counter", metrics.COUNTERS)):
        yield from (f"metric {kind}:{name}" for name in names)


def _schema(line, schema, definitions):
    """Yields the keys, types and choices that a JSON schema accepts. `*` is any key of a map, or item of a list."""
    yield line
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for variant in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _schema(line, variant, definitions)
    if schema.get("type", "null") != "null":
        yield f"{line} :{schema['type']}"
    for choice in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{line} ={choice}"
    properties = schema.get("properties", {})
    # The variants of a union, such as a message's parts, each have their own required keys.
    if tag := properties.get("type", {}).get("const"):
        line = f"{line} type={tag}"
        yield line
    for key, value in properties.items():
        yield from _schema(f"{line} {key}", value, definitions)
    yield from (f"{line} {key} required" for key in schema.get("required", ()))
    for inner in (
        schema.get("items"),
        schema.get("additionalProperties"),
        *schema.get("patternProperties", {}).values(),
    ):
        if isinstance(inner, dict):
            yield from _schema(f"{line} *", inner, definitions)
