"""`triptych run --url`: a job whose rows go to a running server's pipeline, at batch priority."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
from pydantic_core import to_json
from ray.data import Dataset

from graphs.config import GraphConfig
from graphs.jobs.job import ConfiguredJob
from graphs.jobs.pipeline import ACTOR_OPTIONS, actor_pool
from graphs.jobs.pipeline_actors import RowRunner
from graphs.jobs.server import Server
from triptych.documents.no_model import NoModel
from triptych.errors import BadRequest, JobError, TriptychError
from triptych.jobs.work import AMBIGUOUS_CODES
from triptych.pipelines.file import File
from triptych.pipelines.function import USER_CODE_FAILED
from triptych.pipelines.job import PipelineJob
from triptych.pipelines.signature import Signature

# The pauses before each retry of a row, while the server is down or full.
_RETRY_SECONDS = (1, 2, 5, 10, 30, 60)
_CONNECT_SECONDS = 30


def served_pipeline_job(config: GraphConfig, name: str, url: str) -> ConfiguredJob:
    server = Server(url)
    pipelines = {entry["id"]: entry for entry in server.get("/v1/pipelines")["data"]}
    if name not in pipelines:
        raise JobError(f"{server.base} has no pipeline '{name}'. It has {', '.join(pipelines) or 'none'}")
    signature = Signature(**pipelines[name]["signature"])
    versions = dict.fromkeys(pipelines[name]["models"], "on a server")
    job = PipelineJob(NoModel(), config.limits, None, name, signature, (), versions)
    return ConfiguredJob(job, config.only(()), partial(_operators, job, server, server.max_running()))


def _operators(job: PipelineJob, server: Server, max_rows: int, rows: Dataset, block_rows: int) -> Dataset:
    rows = rows.repartition(target_num_rows_per_block=1)
    compute = actor_pool(1, 1, max_rows)
    return rows.map_batches(ServerCaller, fn_constructor_args=[job, server, max_rows], compute=compute, **ACTOR_OPTIONS)


class ServerCaller(RowRunner):
    def __init__(self, job: PipelineJob, server: Server, max_rows: int) -> None:
        super().__init__(job)
        self._server = server
        self._streams = job.signature.streams
        self._url = f"{server.base}/v1/pipelines/{job.pipeline}?priority=batch"
        self._places = asyncio.Semaphore(max_rows)
        # A function may take any time, so only connecting has a limit.
        timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
        self._client = httpx.AsyncClient(timeout=timeout, limits=httpx.Limits(max_connections=None))

    async def result(self, values: dict[str, Any], label: str) -> Any:
        body = to_json(values, inf_nan_mode="null", bytes_mode="base64", fallback=_as_named_url)
        async with self._places:
            for pause in _RETRY_SECONDS:
                with suppress(_ServerDown):
                    return await self._ask(body)
                await asyncio.sleep(pause)
            return await self._ask(body)

    async def _ask(self, body: bytes) -> Any:
        try:
            response = await self._client.post(self._url, content=body, headers=self._server.headers())
        except httpx.TransportError as error:
            raise _ServerDown(f"the server does not answer ({type(error).__name__})") from None
        return read_reply(response, self._streams)


class _ServerDown(JobError):
    """It is no fault of the row, and may pass."""


def read_reply(response: httpx.Response, streams: bool) -> Any:
    """Raises `BadRequest` for a fault of the row, and `JobError` for the server's. Others are left to `ProbedStep`."""
    if response.is_success and not streams:
        return response.json()
    last = response.text
    if response.is_success:
        *events, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line] or [""]
        if last == "[DONE]":
            return [json.loads(event) for event in events]
    try:
        error = json.loads(last)["error"]
        message, code, is_refusal = error["message"], error["code"], error["type"] == "invalid_request_error"
    except (ValueError, KeyError, TypeError):
        raise _ServerDown(
            f"the server's answer was cut off, or is no Triptych's (HTTP {response.status_code})"
        ) from None
    if code in AMBIGUOUS_CODES:
        raise TriptychError(message, code)
    # A stream's error has no header of its own.
    is_abandoned = response.headers.get("x-should-retry") == "false" or (
        response.is_success and code == "stage_unavailable"
    )
    if is_abandoned or code == USER_CODE_FAILED or (is_refusal and response.status_code in (200, 400, 413)):
        raise BadRequest(message)
    raise (JobError if response.status_code in (401, 404) else _ServerDown)(f"the server answered: {message}")


def _as_named_url(value: Any) -> Any:
    return {"url": value.data_url(), "name": value.name} if isinstance(value, File) else str(value)
