"""The ingress deployment: it joins the HTTP API, and stored batches, to the stages' handles."""

import asyncio
import contextvars
import sys
import time
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from cluster.autoscaling import EXPECTED
from deployments import metrics
from deployments.api.app import create_app
from deployments.api.batch_answers import answer
from deployments.api.catalog import Catalog, Tasks
from deployments.api.stored import batch_routes, file_routes
from deployments.batch_runner import BatchRunner
from deployments.drawing import RemoteDrawer
from deployments.meter import log
from deployments.monitor import Monitor
from deployments.remote import RemoteStages
from deployments.topology import CACHE, MEDIA, Topology
from triptych.batches.batches import Batches
from triptych.batches.database import Database
from triptych.batches.files import Files
from triptych.errors import Interrupted
from triptych.settings import Limits
from triptych.tasks.attempts import Attempts
from triptych.tasks.chat import Chat
from triptych.tasks.draw import Draw
from triptych.tasks.expected import Expected
from triptych.tasks.parse import Parse
from triptych.tasks.recovering import Recovering, RecoveringDrawer
from triptych.tasks.yielding import Leading, Yielding


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        topology: Topology,
        handles: dict[str, DeploymentHandle],
        limits: Limits,
        key_digest: bytes | None,
        home: str,
    ) -> None:
        live, background, rooms = {}, {}, {}
        self._nodes, self._expected = topology.nodes, {name: Expected() for name in topology.models}
        for name, expected in self._expected.items():
            live[name], background[name], rooms[name] = _tasks(name, topology, handles, limits, expected)

        database = Database(home)
        batches = Batches(database, files := Files(database, limits.max_stored_bytes))
        runner = BatchRunner(
            batches,
            partial(answer, Catalog(background, topology.failures, topology.parents, sys.maxsize)),
            lambda name: rooms.get(topology.parents.get(str(name), str(name)), 4),
            limits.max_body_bytes,
        )
        self._running = asyncio.create_task(runner.run(), context=contextvars.Context())
        monitor = Monitor(serve.get_replica_context().app_name, topology, handles)
        self._catalog = Catalog(live, topology.failures, topology.parents, limits.max_requests)
        self._sampled = (time.monotonic(), time.process_time())
        self._api = create_app(
            self._catalog, monitor, limits, key_digest, [file_routes(files, limits), batch_routes(batches)]
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """An ingress is full at its limit of requests, or when it takes a whole core."""
        (then, before), (now, spent) = self._sampled, (time.monotonic(), time.process_time())
        self._sampled, load = (now, spent), max((spent - before) / max(now - then, 1e-3), self._catalog.fullness)
        return {"load": min(load, 1), "calls": self._catalog.requests} | {
            # A replica that holds all of an image model's stages gets one call for them.
            EXPECTED + node.name: max(map(self._expected[node.model].at, node.stages))
            for node in self._nodes
            if node.model
        }


def _tasks(
    name: str, topology: Topology, handles: dict[str, DeploymentHandle], limits: Limits, expected: Expected
) -> tuple[Tasks, Tasks, int]:
    """A model's tasks for live requests and for batches, and how many requests a batch keeps in flight."""
    model, (drawn, in_stages) = topology.models[name], _page_room(topology, name)
    last = topology.host(name, "decoder" if model.has_decoder else "diffusion")
    attempts = Attempts(limits.max_retries, partial(_note_retry, name))
    stages = Recovering(RemoteStages(name, handles[MEDIA], handles[CACHE], handles[last]), attempts)
    drawer = RecoveringDrawer(RemoteDrawer(name, topology, handles), attempts) if model.draws else None
    encoding, decoding = max(drawn // 4, 1), max((in_stages - drawn) * 3 // 4, 1)
    room = decoding + 2 * encoding

    def tasks(stages: Any, pages: int) -> Tasks:
        chat = Chat(model, stages, limits, expected)
        return Tasks(chat, Parse(model, stages, limits, drawn, pages, expected), Draw(chat, drawer) if drawer else None)

    if drawer:
        room = model.settings.diffusion.max_running * model.settings.diffusion.most
    live = Leading(stages, model.settings.decoder.most)
    return tasks(live, in_stages), tasks(Yielding(stages, live.clear, encoding, decoding), room), room


def _note_retry(model: str, stage: str, error: Interrupted) -> None:
    metrics.record("retries", model, stage, 1)
    log(f"Trying again: {error.message}")


def _page_room(topology: Topology, model: str) -> tuple[int, int]:
    """The pages that keep every encoder busy, and those that also keep every decoder's batch full."""
    encoders = [node for node in topology.nodes if node.model == model and "encoder" in node.stages]
    drawn = sum(node.max_replicas * (12 if node.gpus else 3) for node in encoders) or 1
    decoder = topology.models[model].settings.decoder
    return drawn, drawn + decoder.max_running * decoder.most
