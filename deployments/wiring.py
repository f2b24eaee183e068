"""A model's tasks, joined to its deployments' handles."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from ray.serve.handle import DeploymentHandle

from deployments import metrics
from deployments.api.pipelines import ServedPipeline
from deployments.backend import ServeBackend
from deployments.request_id import log
from deployments.topology import CACHE, MEDIA, Topology
from triptych.errors import Interrupted
from triptych.graph.client import StageClient
from triptych.graph.kind import Task, TaskContext
from triptych.graph.pending import PendingCalls
from triptych.graph.priority import BatchThrottle, InteractiveGate
from triptych.graph.retry import Retry
from triptych.pipelines.calls import PIPELINE
from triptych.pipelines.spec import PipelineSpec
from triptych.settings import Limits


@dataclass(frozen=True)
class ModelTasks:
    live: list[Task]
    batch: list[Task]
    max_batch_requests: int
    pending: PendingCalls
    gate: InteractiveGate


def connect(name: str, topology: Topology, handles: dict[str, DeploymentHandle], limits: Limits) -> ModelTasks:
    kind = topology.models[name]
    specs = [spec for spec in topology.deployments if spec.model == name]
    by_stage = {stage: handles[spec.name] for spec in specs for stage in spec.stages}
    backend = ServeBackend(name, by_stage | {MEDIA: handles[MEDIA], CACHE: handles[CACHE]})
    gpu_stages = frozenset(stage for spec in specs if spec.gpus for stage in spec.stages)
    batch_limits = kind.batch_limits(gpu_stages)

    retry = Retry(limits.max_retries, partial(_note_retry, name))
    gate = InteractiveGate(batch_limits.live_calls)
    live = TaskContext(kind.model, StageClient(backend, gate, retry), limits, gpu_stages=gpu_stages)
    batch = replace(
        live,
        client=StageClient(backend, BatchThrottle(gate, batch_limits.max_calls), retry),
        is_batch=True,
        input_slot=asyncio.Semaphore(batch_limits.max_inputs),
    )
    return ModelTasks(kind.tasks(live), kind.tasks(batch), batch_limits.max_requests, live.pending, gate)


def connect_pipeline(
    spec: PipelineSpec, topology: Topology, handle: DeploymentHandle, models: dict[str, ModelTasks], limits: Limits
) -> ServedPipeline:
    retry = Retry(limits.max_retries, partial(_note_retry, spec.name))
    client = StageClient(ServeBackend(spec.name, {PIPELINE: handle}), retry)
    used = spec.models & models.keys()
    stages = {
        models[name].pending: [stage for group in topology.models[name].groups for stage in group.stages]
        for name in used
    }
    return ServedPipeline(spec, client, stages, [models[name].gate for name in used], limits.max_requests)


def _note_retry(model: str, stage: str, error: Interrupted) -> None:
    metrics.record("retries", model, stage, 1)
    log(f"Trying again: {error.message}")
