"""The workers of `triptych run`. Each runs the function on many rows at once, and the models batch their calls."""

import asyncio
import json
import traceback
from abc import ABC, abstractmethod
from contextlib import aclosing
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from deployments.actor_pool import ActorPool
from deployments.api.errors import refusal
from deployments.api.handles import open_models
from deployments.backend import put_in_store
from deployments.topology import Topology
from graphs.config import GraphConfig
from graphs.jobs.actors import crash_log, read_work, with_work
from graphs.local_graph import local_catalog
from triptych.errors import Abandoned, BadRequest, JobError, LoadError, TriptychError
from triptych.graph.calls import StageCall, StoredCall
from triptych.graph.client import Middleware, Replies, Send
from triptych.graph.kind import ModelKind
from triptych.graph.retry import Retry
from triptych.jobs.items import Item
from triptych.jobs.work import ProbedStep, Work, run_step
from triptych.pipelines.calls import PIPELINE
from triptych.pipelines.function import USER_CODE_FAILED, PipelineFunction, whole_result
from triptych.pipelines.job import PipelineJob


class RowRunner(ABC):
    def __init__(self, job: PipelineJob) -> None:
        self._job = job
        self._crashes = crash_log()
        self._step = ProbedStep(self._run)

    @abstractmethod
    async def result(self, values: dict[str, Any], label: str) -> Any:
        """`label` names the row in an error."""

    async def __call__(self, table: pa.Table) -> pa.Table:
        self._crashes.check()
        rows = await asyncio.gather(*(run_step(PIPELINE, work, self._step) for work in read_work(table)))
        return with_work(table, rows)

    async def _run(self, work: Work) -> Work:
        item: Item = work.payload
        values = await self._job.arguments(item)
        label = (item.name or "a row") if item.row is None else f"row {item.row}"
        try:
            async with self._crashes.watching(work.key):
                result = await self.result(values, label)
        except Abandoned as error:
            raise BadRequest(error.message) from None
        except TriptychError as error:
            if error.code != USER_CODE_FAILED:
                raise
            return work.failed(PIPELINE, error.message, traceback=_traceback(error))
        return work.finished(result=json.dumps(result, ensure_ascii=False))


def _traceback(error: TriptychError) -> str | None:
    return "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else None


class PipelineActor(RowRunner):
    """It holds the user's function, `media` and a cache. `pools` has the actors of each model's stages."""

    def __init__(
        self, job: PipelineJob, config: GraphConfig, topology: Topology, pools: dict[str, dict[str, ActorPool]]
    ) -> None:
        super().__init__(job)
        self._config = config
        self._pools = pools
        self._catalog = local_catalog(topology, config, self._sender, self._middleware, [_payloads_in_store])
        self._function: PipelineFunction | None = None
        if any(kind.model.has_encoder for kind in job.kinds):
            import torch

            # Each of `media`'s threads works on an image of its own.
            torch.set_num_threads(1)

    def _sender(self, kind: ModelKind) -> Send:
        return lambda call: self._pools[kind.model.name][call.stage].send(call)

    def _middleware(self) -> list[Middleware]:
        return [_in_background, Retry(self._config.limits.max_retries, lambda *_: None)]

    async def result(self, values: dict[str, Any], label: str) -> Any:
        function = self._function = self._function or self._load()
        limits = self._config.limits
        with function.blamed_for_errors(label):
            try:
                arguments = function.arguments.model_validate(values, strict=False)
            except ValidationError as error:
                raise refusal(error) from None
        with open_models(self._catalog, limits, is_batch=True) as models:
            replies = [reply async for reply in function.run(models, arguments, limits, label)]
        return whole_result(replies, function.streams)

    def _load(self) -> PipelineFunction:
        """An error that is raised here, unlike one in the constructor, reaches the driver with its message."""
        name = self._job.pipeline
        try:
            return PipelineFunction(name, self._config.pipelines[name], self._config.code_folder)
        except LoadError as error:
            raise JobError(f"a worker's node cannot load {error}") from None


async def _payloads_in_store(send: Send, call: StageCall[Any, Any]) -> Replies:
    """Otherwise a recording's whole spectrogram would be copied into the call for each of its windows."""
    async with aclosing(send(call)) as replies:
        async for reply in replies:
            if isinstance(call, StoredCall):
                header, payload = reply
                yield header, await put_in_store(await payload.get())
            else:
                yield reply


def _in_background(send: Send, call: StageCall[Any, Any]) -> Replies:
    """No one watches a row's tokens arrive, so they travel in few chunks."""
    return send(call.in_background())
