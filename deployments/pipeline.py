"""A pipeline's deployment. The user's code runs here, so that a fault or a blocking call in it delays nothing else."""

import logging
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from ray.serve.handle import DeploymentHandle

from deployments.api.body import validated
from deployments.api.catalog import Catalog
from deployments.api.handles import open_models
from deployments.cpu_load import CpuLoad
from deployments.meter import Meter
from deployments.ray_private import get_request_id
from deployments.server import StageServer
from deployments.topology import Topology
from deployments.wiring import connect
from triptych.errors import LoadError, Unavailable
from triptych.pipelines.function import PipelineFunction
from triptych.pipelines.spec import PipelineSpec
from triptych.settings import Limits

logger = logging.getLogger("ray.serve")


class PipelineReplica(StageServer):
    """`topology` has only the models that the function may use. The ingress has admitted each request already."""

    async def __init__(  # type: ignore[misc]
        self,
        spec: PipelineSpec,
        folder: Path | None,
        topology: Topology,
        handles: dict[str, DeploymentHandle],
        limits: Limits,
    ) -> None:
        self._meter = Meter(spec.name, dict)
        super().__init__(self._meter)
        self._limits = limits
        self._cpu_load = CpuLoad()
        models = {name: connect(name, topology, handles, limits) for name in topology.models}
        self._live = Catalog(topology, {name: model.live for name, model in models.items()}, sys.maxsize)
        self._batch = Catalog(topology, {name: model.batch for name, model in models.items()}, sys.maxsize)
        self._failure = ""
        try:
            self._function = PipelineFunction(spec.name, spec.settings, folder)
        except LoadError as error:
            # The builder could import it, so this node differs. If this raised, Serve would keep callers waiting.
            logger.exception("The pipeline cannot be loaded")
            self._failure = f"The node that runs it cannot load {error}."

    def find_stage(self, model: str, name: str) -> "PipelineReplica":
        if self._failure:
            raise Unavailable(self._failure, "model_load_failed")
        return self

    async def run(self, body: bytes, is_batch: bool) -> AsyncGenerator[str, None]:
        label = f"request {get_request_id()}"
        with self._function.blamed_for_errors(label):
            arguments = validated(self._function.arguments, body)
        with open_models(self._batch if is_batch else self._live, self._limits, is_batch) as models:
            async with aclosing(self._function.run(models, arguments, self._limits, label)) as replies:
                async for reply in replies:
                    yield reply

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """A replica mostly waits for models, so it is full only when it takes a whole core."""
        return {"load": self._cpu_load.sample(), "calls": self._meter.sample()["calls"]}
