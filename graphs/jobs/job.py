"""Chooses a job's model, from a config file and a command's options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from graphs.config import GraphConfig
from graphs.jobs.server import served_model
from graphs.serve_file import read_serve_file
from triptych.chat.job import CaptionJob
from triptych.documents import office
from triptych.documents.job import ParseJob
from triptych.documents.kind import DocumentParser
from triptych.documents.no_model import NoModel
from triptych.documents.types import Mode
from triptych.errors import JobError, LoadError
from triptych.graph.kind import ModelKind
from triptych.imagegen.kind import ImageModel
from triptych.jobs import storage
from triptych.jobs.folder import stored_settings
from triptych.jobs.items import Item, is_url, suffix
from triptych.jobs.job import Job
from triptych.kinds import resolve_model
from triptych.settings import JOB_LIMITS, Limits, ModelSettings
from triptych.types import Detail, Document

if TYPE_CHECKING:
    from ray.data import Dataset

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class ConfiguredJob:
    """`config` has the pools and the replicas to run with, and no model but the job's.

    `operators`, if given, replace the actors that would run `job.preprocess` and `job.steps`. They get a lazy dataset,
    and the number of rows that a block should have. Its column `actors.WORK` holds each row's `Work`, whose payload is
    its `Item`: see `read_work` and `with_work`. They return the same rows with the other columns untouched, and each
    `Work` either `finished`, with the fields of `job.result_schema()`, or `failed`. An item that has a `fault` must
    fail with it. `run_step` turns a row's exception into a failed row, and a `JobError` stops the job.
    """

    job: Job
    config: GraphConfig
    operators: "Callable[[Dataset, int], Dataset] | None" = None


def read_config(config_file: str | Path | None, with_pipelines: bool = False) -> GraphConfig:
    """Limits that the file does not set are a job's, and not a server's. Only a pipeline has a use for `stages`."""
    try:
        _, config = read_serve_file(Path(config_file) if config_file else None, None, None)
    except ValueError as error:
        raise JobError(str(error)) from None
    if not config_file:
        # The default graph joins stages to start sooner. A job splits them, so that each has its own queue of rows.
        joined = {name: model for name, model in config.models.items() if model.placement == "together"}
        split = {name: model.model_copy(update={"placement": "split"}) for name, model in joined.items()}
        config = config.model_copy(update={"models": config.models | split})
    if not with_pipelines:
        config = config.only(config.models)
    limits = Limits.model_validate(JOB_LIMITS | config.limits.model_dump(exclude_unset=True))
    return config.model_copy(update={"limits": limits})


def configure(
    make_job: Callable[[ModelKind, Limits, str | None], Job],
    config_file: str | Path | None,
    name: str | None = None,
    default_name: str = "",
) -> ConfiguredJob:
    """`make_job` is a subclass of `Job`. `name` is a model or an adapter in the config, a hub id or a folder."""
    config = read_config(config_file)
    name = name or _default_model(config, default_name)
    name = config.aliases.get(name, name)
    key = next((key for key, model in config.models.items() if name == key or name in model.adapters), None)
    settings = config.models[key] if key else ModelSettings(source=name)
    try:
        kind = resolve_model(key or Path(name).name, settings)
    except LoadError as error:
        hint = "" if key else f". The config's models are {', '.join(config.models)}"
        raise JobError(f"{error}{hint}") from None
    job = make_job(kind, config.limits, name if name in settings.adapters else None)
    return ConfiguredJob(job, config.model_copy(update={"models": {kind.model.name: settings}}))


def caption_job(
    config: str | Path | None,
    name: str | None,
    prompt: str | None,
    detail: Detail,
    schema: dict[str, Any] | None,
    max_tokens: int,
    output: str | None = None,
    url: str | None = None,
) -> ConfiguredJob:
    """If the folder `output` holds this job, the prompt keeps the meaning that it has there.

    With `url`, `name` is a model of that running server.
    """
    stored = stored_settings(storage.to_uri(output), CaptionJob) if output else None
    has_templates = stored["templates"] if stored and stored.get("prompt") == prompt else True
    if detail not in ("auto", "low", "high"):
        raise JobError(f"detail is auto, low or high, not {detail!r}")
    make_job = partial(
        CaptionJob, prompt=prompt, detail=detail, schema=schema, max_tokens=max_tokens, has_templates=has_templates
    )
    if url:
        settings = served_model(url, name, "vision")
        graph = read_config(config).model_copy(update={"models": {settings.source: settings}})
        return ConfiguredJob(
            make_job(resolve_model(settings.source, settings), graph.limits, None, is_served=True), graph
        )
    configured = configure(make_job, config, name, "vision")
    # A chat model that reads only text can answer rows that have no file.
    if not configured.job.kind.capabilities["completion_chat"]:
        _check_reads_images(configured.job.kind, name)
    return configured


def parse_job(config: str | Path | None, name: str | None, max_tokens: int | None, mode: Mode) -> ConfiguredJob:
    if mode not in get_args(Mode):
        raise JobError(f"mode is auto, model or text, not {mode!r}")
    if mode == "text":
        graph = read_config(config).model_copy(update={"models": {}})
        return ConfiguredJob(ParseJob(NoModel(), graph.limits, None, None, mode), graph)
    configured = configure(partial(ParseJob, max_tokens=max_tokens, mode=mode), config, name, "parse")
    kind = configured.job.kind
    _check_reads_images(kind, name)
    if not (isinstance(kind, DocumentParser) and kind.dialect and kind.model.has_encoder):
        return configured
    # Such a parser's answers decide what it encodes next, and a job's rows cannot flow back to the encoder.
    settings = kind.model.settings.model_copy(update={"placement": "together"})
    job = replace(configured.job, kind=resolve_model(kind.model.name, settings))
    return ConfiguredJob(job, configured.config.model_copy(update={"models": {kind.model.name: settings}}))


def without_model_for(items: Iterable[Item], configured: ConfiguredJob) -> ConfiguredJob:
    """A parse job starts no model if its inputs are all office and web files."""
    job = configured.job
    if not isinstance(job, ParseJob) or not all(map(_is_office_file, items)):
        return configured
    config = configured.config.model_copy(update={"models": {}})
    return ConfiguredJob(ParseJob(NoModel(), job.limits, None, None, "text"), config)


def _is_office_file(item: Item) -> bool:
    """A suffix can be wrong, so the file's first bytes must not be those of a PDF or an image."""
    if (
        suffix(item.source) not in (*office.SUFFIXES, *office.LEGACY_SUFFIXES)
        or is_url(item.source)
        or item.is_embedded
    ):
        return False
    try:
        with storage.open_file(item.source) as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, ValueError):
        return True  # Its row will fail, with or without a model.
    return b"%PDF-" not in head and office.is_office(Document("", len(head), head, name=item.source))


def annotation_model(
    config_file: str | Path | None, name: str | None, needs_vision: bool
) -> tuple[ModelKind, str | None]:
    """The chat model and its adapter. The default is `vision`, or else the first that can do it, with `parse` last."""
    make_job = partial(CaptionJob, prompt=None, detail="auto", schema=None, max_tokens=1)
    names = (
        [name] if name else sorted(read_config(config_file).models, key=lambda key: (key == "parse", key != "vision"))
    )
    for each in names:
        job = configure(make_job, config_file, each).job
        if job.kind.capabilities["completion_chat"] and (job.kind.capabilities["vision"] or not needs_vision):
            return job.kind, job.adapter
    wanted = "a chat model that reads images" if needs_vision else "a chat model"
    raise JobError(f"annotations need {wanted}, which {' or '.join(names)} is not. Choose one with --annotation-model")


def configured_settings(config: GraphConfig, name: str | None, default_name: str) -> ModelSettings | None:
    """The settings of the model that `configure` would choose, if it is in the config. Nothing is looked up."""
    if not name and len(config.models) == 1:
        return next(iter(config.models.values()))
    name = name or default_name
    name = config.aliases.get(name, name)
    return next((model for key, model in config.models.items() if name == key or name in model.adapters), None)


def _default_model(config: GraphConfig, default_name: str) -> str:
    if default_name in config.models or default_name in config.aliases:
        return default_name
    if len(config.models) == 1:
        return next(iter(config.models))
    raise JobError(f"choose a model with --model: the config has {', '.join(config.models)}")


def _check_reads_images(kind: ModelKind, name: str | None) -> None:
    name = name or kind.model.name
    if isinstance(kind, ImageModel):
        raise JobError(f"model '{name}' makes images, which is the job of `triptych generate`")
    if not kind.capabilities["vision"]:
        raise JobError(f"model '{name}' reads only text")
