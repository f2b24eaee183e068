"""The ingress deployment: it joins the HTTP API to the stages' handles."""

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.app import create_app
from deployments.api.catalog import Catalog
from deployments.monitor import Monitor
from deployments.remote import RemoteStages
from deployments.topology import CACHE, MEDIA, Topology
from triptych.settings import Limits
from triptych.tasks.chat import Chat


@serve.ingress()
class Ingress:
    def __init__(
        self, topology: Topology, handles: dict[str, DeploymentHandle], limits: Limits, key_digest: bytes | None
    ) -> None:
        chats = {}
        for name, model in topology.models.items():
            stages = RemoteStages(name, handles[MEDIA], handles[CACHE], handles[topology.host(name, "decoder")])
            chats[name] = Chat(model, stages, limits)
        monitor = Monitor(serve.get_replica_context().app_name, topology, handles)
        catalog = Catalog(chats, topology.failures, topology.parents, limits.max_requests)
        self._api = create_app(catalog, monitor, limits, key_digest)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api
