"""The ingress deployment: it joins the HTTP API, and stored batches, to the stages' handles."""

import asyncio
import contextvars
import sys
from functools import partial

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from cluster.autoscaling import PENDING_CALLS_PREFIX
from deployments.api.app import create_app
from deployments.api.batch_answers import answer
from deployments.api.catalog import Catalog
from deployments.api.cors import with_cors
from deployments.api.pipelines import PREFIX
from deployments.api.responses.history import History, remove_expired_hourly
from deployments.api.responses.routes import response_routes
from deployments.api.stored import stored_routes
from deployments.api.uploads import Uploads
from deployments.batch_runner import BatchRunner
from deployments.cpu_load import CpuLoad
from deployments.links.http import respond
from deployments.links.replicas import listen
from deployments.monitor import Monitor
from deployments.proxy.admission import ProxyLimits
from deployments.proxy.graphs import LIMITS_PATH
from deployments.shared_home import SharedHome
from deployments.topology import Topology, pipeline_deployment
from deployments.wiring import connect, connect_pipeline
from triptych.batches.batches import Batches
from triptych.batches.database import Database
from triptych.batches.files import Files
from triptych.batches.stored_responses import StoredResponses
from triptych.graph.kind import BatchLimits
from triptych.pipelines.spec import PipelineSpec
from triptych.settings import Limits


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        topology: Topology,
        handles: dict[str, DeploymentHandle],
        limits: Limits,
        key_digest: bytes | None,
        home: str,
        max_replicas: int,
        pipelines: list[PipelineSpec],
        cors_origins: tuple[str, ...],
    ) -> None:
        self._specs = topology.deployments
        self._models = {name: connect(name, topology, handles, limits) for name in topology.models}
        self._catalog = Catalog(topology, {name: m.live for name, m in self._models.items()}, limits.max_requests)
        batch_catalog = Catalog(topology, {name: m.batch for name, m in self._models.items()}, sys.maxsize)
        self._pipelines = {
            spec.name: connect_pipeline(spec, topology, handles[pipeline_deployment(spec.name)], self._models, limits)
            for spec in pipelines
        }

        def max_batch_requests(endpoint: str, name: object) -> int:
            if pipeline := self._pipelines.get(endpoint.removeprefix(PREFIX)):
                used = pipeline.spec.reachable & self._models.keys()
                return max((self._models[each].max_batch_requests for each in used), default=BatchLimits.max_requests)
            model = self._models.get(topology.model_of(str(name)))
            return model.max_batch_requests if model else BatchLimits.max_requests

        database = Database(home)
        batches = Batches(database, Files(database, limits.max_stored_bytes))
        uploads = Uploads(batches, limits.max_body_bytes)
        check_home = SharedHome(database.home, topology.build_id).check if topology.build_id else lambda: None
        history = History(StoredResponses(home, limits), batches.files, limits.max_body_bytes, check_home)
        self._expiry_task = asyncio.create_task(remove_expired_hourly(history.stored), context=contextvars.Context())
        answer_request = partial(answer, batch_catalog, pipelines=self._pipelines, history=history, uploads=uploads)
        runner = BatchRunner(batches, answer_request, max_batch_requests, limits.max_body_bytes)
        self._runner_task = asyncio.create_task(runner.run(), context=contextvars.Context())
        monitor = Monitor(serve.get_replica_context().app_name, topology, handles)
        self._cpu_load = CpuLoad()
        stored = stored_routes(batches, limits, topology.build_id, self._pipelines)
        routers = [stored, response_routes(self._catalog, batch_catalog, history, limits)]
        self._api = create_app(
            self._catalog, batch_catalog, monitor, limits, key_digest, routers, self._pipelines, uploads
        )
        proxy_limits = ProxyLimits(
            limits.max_requests * max_replicas,
            limits.max_body_bytes,
            limits.max_file_bytes,
            limits.max_buffered_bytes,
            limits.max_waiting_bytes,
            cors_origins,
        )
        self._api.add_middleware(with_cors, cors_origins)
        self._api.add_api_route(LIMITS_PATH, lambda: proxy_limits, include_in_schema=False)
        self._links = listen(partial(respond, self._api))

    async def __del__(self) -> None:
        await self._links.drain()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """An ingress is full at its limit of requests, or when it takes a whole core."""
        requests = self._catalog.requests + sum(pipeline.requests for pipeline in self._pipelines.values())
        stats = {"load": min(max(self._cpu_load.sample(), self._catalog.utilization), 1), "calls": requests}
        for spec in self._specs:
            if spec.model:
                # A replica that holds several stages may get one call for all of them, so their counts are not added.
                stats[PENDING_CALLS_PREFIX + spec.name] = max(map(self._models[spec.model].pending.count, spec.stages))
        return stats
