"""Reading a Serve config file for `triptych serve`."""

from importlib.resources import files
from pathlib import Path

import yaml
from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from cluster.autoscaling import POLICY
from graphs.config import GraphConfig
from triptych.settings import problems

_BUILDERS = ("graphs.app:build", "graphs.app.build")


def read_serve_file(path: Path | None, host: str | None, port: int | None) -> tuple[ServeDeploySchema, GraphConfig]:
    """With no path, the built-in default graph. Raises ValueError with a message for the operator."""
    try:
        document = yaml.safe_load((path or files("graphs") / "default.yaml").read_bytes())
        schema = ServeDeploySchema.model_validate(document)
        if len(schema.applications) != 1 or schema.applications[0].import_path not in _BUILDERS:
            raise ValueError(f"{path} must have one application, with import_path: {_BUILDERS[0]}")
        # Serve's schema would bind every interface if the file names no host.
        http = {"host": "127.0.0.1"} | schema.http_options.model_dump(exclude_unset=True)
        http |= {key: value for key, value in (("host", host), ("port", port)) if value is not None}
        schema.http_options = schema.http_options.model_validate(http)
        application = schema.applications[0]
        application.autoscaling_policy = application.autoscaling_policy or {"policy_function": POLICY}
        return schema, GraphConfig.model_validate(application.args)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except ValidationError as error:
        raise ValueError(f"{path} is not a valid config:{problems(error)}") from None
