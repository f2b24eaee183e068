"""A running Triptych server that a job sends its rows to, at batch priority."""

import os
from typing import Any

import httpx

from triptych.engines.remote.server import read_key
from triptych.errors import JobError, LoadError
from triptych.settings import ModelSettings

KEY_VARIABLE = "TRIPTYCH_API_KEY"
_TIMEOUT_SECONDS = 30
_MAX_RUNNING = 256


class Server:
    """`url` is the server's address, with or without /v1. Workers get this object, so it holds no key."""

    def __init__(self, url: str) -> None:
        if "@" in url:
            raise JobError(f"--url must hold no credentials. Put the server's key in {KEY_VARIABLE}")
        self.base = url.rstrip("/").removesuffix("/v1")
        self.key_variable = KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None

    def headers(self) -> dict[str, str]:
        try:
            key = read_key(self.key_variable)
        except LoadError as error:
            raise JobError(str(error)) from None
        return {"Authorization": f"Bearer {key}"} if key else {}

    def get(self, path: str) -> Any:
        try:
            response = httpx.get(self.base + path, headers=self.headers(), timeout=_TIMEOUT_SECONDS)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise JobError(f"{self.base} needs its API key in {KEY_VARIABLE}")
            return response.raise_for_status().json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise JobError(f"cannot use {self.base} as a Triptych server: {cause}") from None

    def max_running(self) -> int:
        """Half of the requests that the server admits stay free for live ones."""
        return min(max(int(self.get("/proxy-limits")["max_requests"]) // 2, 1), _MAX_RUNNING)


def served_model(url: str, name: str | None, default_name: str) -> ModelSettings:
    """A server's chat model as a remote model. The server is asked now, so that a mistake shows early."""
    server = Server(url)
    models = {model["id"]: model for model in server.get("/v1/models")["data"]}
    max_running = server.max_running()
    chat_models = [each for each, model in models.items() if model["capabilities"]["completion_chat"]]
    name = name or (chat_models[0] if len(chat_models) == 1 else default_name)
    if name not in chat_models:
        raise JobError(f"{server.base} has no chat model '{name}'. Choose one with --model: {', '.join(chat_models)}")
    settings = {"source": name, "engine": "remote", "url": f"{server.base}/v1?priority=batch"}
    return ModelSettings.model_validate(
        settings | {"api_key_env": server.key_variable, "decoder": {"max_running": max_running}}
    )
