"""A job's model and settings, from a config and a command's options."""

import json
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from deployments.api.ocr_pages import PageWriter
from deployments.api.ocr_schema import OcrRequest
from graphs.config import GraphConfig
from graphs.serve_file import read_serve_file
from triptych.chat.job import Captioning
from triptych.documents.job import Parsing
from triptych.errors import JobError, LoadError
from triptych.jobs.items import Task
from triptych.kinds import resolve_model
from triptych.models.model import Model
from triptych.settings import Limits, ModelSettings
from triptych.text.page import Page
from triptych.types import ChatOptions, Detail, PageOptions

# The inputs are the operator's own, so files may be large and nearby. A cloud's metadata address stays barred.
_NEARBY = "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8", "::1/128"
_LIMITS = {"max_body_bytes": 2**30, "fetch_seconds": 60, "allowed_networks": tuple(map(ip_network, _NEARBY))}


@dataclass(frozen=True)
class Job:
    """`config` has only the job's model. `settings` are all that its results depend on."""

    task: Task
    config: GraphConfig
    steps: Captioning | Parsing
    settings: dict[str, Any]


def caption_job(
    config: str | Path | None,
    name: str | None,
    prompt: str | None,
    detail: Detail,
    schema: dict[str, Any] | None,
    max_tokens: int,
) -> Job:
    if detail not in ("auto", "low", "high"):
        raise JobError(f"detail is auto, low or high, not {detail!r}")
    graph, model, adapter = _choose(config, name, "vision")
    steps = Captioning(model, prompt, detail, ChatOptions(max_tokens, seed=0, schema=schema, adapter=adapter))
    settings = {"prompt": prompt, "detail": detail, "schema": schema, "max_tokens": max_tokens}
    settings |= {"max_video_frames": graph.limits.max_video_frames, "video_positions": model.settings.video_positions}
    return Job("caption", graph, steps, _model_settings(model, adapter) | settings)


def parse_job(config: str | Path | None, name: str | None, max_tokens: int | None) -> Job:
    graph, model, adapter = _choose(config, name, "parse")
    steps = Parsing(model, PageOptions(max_tokens, adapter=adapter), page_columns)
    return Job("parse", graph, steps, _model_settings(model, adapter) | {"max_tokens": max_tokens})


def page_columns(page: Page) -> dict[str, Any]:
    """As /v1/ocr gives them."""
    out = PageWriter(OcrRequest.model_construct()).write(page)
    return {"markdown": out["markdown"], "page_status": page.status, "blocks": json.dumps(out["blocks"])}


def _choose(path: str | Path | None, name: str | None, usual: str) -> tuple[GraphConfig, Model, str | None]:
    """`name` is a model or an adapter in the config, a hub id or a folder."""
    try:
        config = read_serve_file(Path(path) if path else None, None, None)[1]
    except ValueError as error:
        raise JobError(str(error)) from None
    models = config.models
    if not (name := name or (usual if usual in models else next(iter(models)) if len(models) == 1 else None)):
        raise JobError(f"choose a model with --model: the config has {', '.join(models)}")
    key = next((key for key, each in models.items() if name == key or name in each.adapters), None)
    settings = models[key] if key else ModelSettings(source=name)
    try:
        model = resolve_model(key or Path(name).name, settings).model
    except LoadError as error:
        raise JobError(f"{error}" + f". The config's models are {', '.join(models)}" * (not key)) from None
    if model.draws:
        raise JobError(f"model '{name}' makes images, which jobs do not; use the Batch API")
    if not model.has_encoder:
        raise JobError(f"model '{name}' reads only text")
    limits = Limits.model_validate(_LIMITS | config.limits.model_dump(exclude_unset=True))
    graph = config.model_copy(update={"models": {model.name: settings}, "limits": limits})
    return graph, model, name if name in settings.adapters else None


def _model_settings(model: Model, adapter: str | None) -> dict[str, Any]:
    settings = model.settings
    return {
        "model": model.checkpoint.source,
        "revision": model.checkpoint.revision,
        "adapter": model.adapters[adapter].checkpoint.revision if adapter else None,
        "weights": settings.weights,
        "dtype": [settings.dtype_of(stage) for stage in ("encoder", "decoder")],
        "quantization": settings.decoder.quantization,
    }
