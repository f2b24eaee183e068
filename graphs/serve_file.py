"""Reading a Serve config file for `triptych serve`."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from cluster.autoscaling import POLICY
from graphs.config import GraphConfig
from triptych.settings import unknown_key
from triptych.settings_file import reading

_BUILDERS = ("graphs.app:build", "graphs.app.build")
_NESTED: dict[str, type[BaseModel]] = {"http_options": HTTPOptionsSchema, "applications": ServeApplicationSchema}


def read_serve_file(path: Path | None, host: str | None, port: int | None) -> tuple[ServeDeploySchema, GraphConfig]:
    """With no path, it reads the default graph. Raises ValueError with a message for the operator."""
    with reading(path, "config"):
        document = yaml.safe_load((path or files("graphs") / "default.yaml").read_bytes())
        _check_keys(document, ServeDeploySchema, path)
        schema = ServeDeploySchema.model_validate(document)
        if len(schema.applications) != 1 or schema.applications[0].import_path not in _BUILDERS:
            raise ValueError(f"{path} must have one application, with import_path: {_BUILDERS[0]}")
        # Serve's schema would bind every interface if the file names no host.
        http = {"host": "127.0.0.1"} | schema.http_options.model_dump(exclude_unset=True)
        http |= {key: value for key, value in (("host", host), ("port", port)) if value is not None}
        schema.http_options = schema.http_options.model_validate(http)
        application = schema.applications[0]
        application.autoscaling_policy = application.autoscaling_policy or {"policy_function": POLICY}
        config = GraphConfig.model_validate(application.args)
        if path and (config.pipelines or config.stages):
            folder = (path.parent / (config.code_folder or Path()).expanduser()).resolve()
            application.args["code_folder"] = str(folder)
            config = config.model_copy(update={"code_folder": folder})
        return schema, config


def _check_keys(given: Any, schema: type[BaseModel], path: Path | None) -> None:
    """Serve would ignore a key that it does not know."""
    if not isinstance(given, dict):
        return
    for key, value in given.items():
        if key in GraphConfig.model_fields:
            raise ValueError(f"{path} has {key} in the wrong place. It goes under the application's args")
        if key not in schema.model_fields:
            raise ValueError(f"{path} has the {unknown_key(key, schema)}")
        if key in _NESTED:
            for item in value if isinstance(value, list) else [value]:
                _check_keys(item, _NESTED[key], path)
