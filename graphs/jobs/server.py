"""A running Triptych server's model, as a remote model whose requests have batch priority."""

import os
from typing import Any

import httpx

from triptych.engines.remote.server import read_key
from triptych.errors import JobError, LoadError
from triptych.settings import ModelSettings

KEY_VARIABLE = "TRIPTYCH_API_KEY"
_TIMEOUT_SECONDS = 30
_MAX_RUNNING = 256


def served_model(url: str, name: str | None, default_name: str) -> ModelSettings:
    """`url` is the server's address, with or without /v1. It is asked now, so that a mistake shows early."""
    if "@" in url:
        raise JobError(f"--url must hold no credentials. Put the server's key in {KEY_VARIABLE}")
    base = url.rstrip("/").removesuffix("/v1")
    key_variable = KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None
    models = {model["id"]: model for model in _get(base, "/v1/models", key_variable)["data"]}
    limits = _get(base, "/proxy-limits", key_variable)
    chat_models = [each for each, model in models.items() if model["capabilities"]["completion_chat"]]
    name = name or (chat_models[0] if len(chat_models) == 1 else default_name)
    if name not in chat_models:
        raise JobError(f"{base} has no chat model '{name}'. Choose one with --model: {', '.join(chat_models)}")
    # Half of the requests that the server admits stay free for live ones.
    max_running = min(max(limits["max_requests"] // 2, 1), _MAX_RUNNING)
    settings = {"source": name, "engine": "remote", "url": f"{base}/v1?priority=batch", "api_key_env": key_variable}
    return ModelSettings.model_validate(settings | {"decoder": {"max_running": max_running}})


def _get(base: str, path: str, key_variable: str | None) -> Any:
    try:
        key = read_key(key_variable)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        response = httpx.get(base + path, headers=headers, timeout=_TIMEOUT_SECONDS)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise JobError(f"{base} needs its API key in {KEY_VARIABLE}")
        return response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, LoadError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise JobError(f"cannot use {base} as a Triptych server: {cause}") from None
