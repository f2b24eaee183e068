"""The config's `pipelines` and `stages`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from triptych.settings import Replicas, StageSettings

# It is a part of a URL and of a deployment's name.
PipelineName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]


def _import_path(path: str) -> str:
    module, _, name = path.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError(f"write {path!r} as module:name, such as invoices:extract for `extract` in invoices.py")
    return path


ImportPath = Annotated[str, AfterValidator(_import_path)]


class PipelineSettings(Replicas):
    function: ImportPath
    # The models and stages that the function may use. Without it, they are read from the function's source.
    models: tuple[str, ...] | None = None
    # In a job, the rows that each worker runs at once.
    max_rows: PositiveInt | None = None


class OwnStageSettings(StageSettings):
    source: ImportPath
    args: dict[str, Any] = {}
    batch_size: PositiveInt = 16
    # Most classes compute on a CPU, and must not take a share of a GPU unasked.
    gpus: Annotated[float, Field(ge=0, le=1)] | None = 0


PipelineEntry = Annotated[PipelineSettings, BeforeValidator(lambda v: {"function": v} if isinstance(v, str) else v)]


def _stage_entry(value: Any) -> Any:
    """A stage that names a pool gets its share of that pool, as a model's stages do."""
    if isinstance(value, str):
        return {"source": value}
    return {"gpus": None} | value if isinstance(value, dict) and value.get("pool") else value


OwnStageEntry = Annotated[OwnStageSettings, BeforeValidator(_stage_entry)]
