"""The ingress deployment: it joins the HTTP API to the stages' handles."""

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.app import create_app
from deployments.api.catalog import Catalog, Tasks
from deployments.monitor import Monitor
from deployments.remote import RemoteStages
from deployments.topology import CACHE, MEDIA, Topology
from triptych.settings import Limits
from triptych.tasks.chat import Chat
from triptych.tasks.parse import Parse


@serve.ingress()
class Ingress:
    def __init__(
        self, topology: Topology, handles: dict[str, DeploymentHandle], limits: Limits, key_digest: bytes | None
    ) -> None:
        tasks = {}
        for name, model in topology.models.items():
            stages = RemoteStages(name, handles[MEDIA], handles[CACHE], handles[topology.host(name, "decoder")])
            tasks[name] = Tasks(Chat(model, stages, limits), Parse(model, stages, limits, *_page_room(topology, name)))
        monitor = Monitor(serve.get_replica_context().app_name, topology, handles)
        catalog = Catalog(tasks, topology.failures, topology.parents, limits.max_requests)
        self._api = create_app(catalog, monitor, limits, key_digest)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def _page_room(topology: Topology, model: str) -> tuple[int, int]:
    """The pages that keep every encoder busy, and those that also keep every decoder's batch full."""
    encoders = [node for node in topology.nodes if node.model == model and "encoder" in node.stages]
    drawn = sum(node.max_replicas * (12 if node.gpus else 3) for node in encoders) or 1
    decoder = topology.models[model].settings.decoder
    return drawn, drawn + decoder.max_running * decoder.most
