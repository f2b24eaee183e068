"""The private names of Ray that we rely on are where we expect them, and only one module uses any."""

import ast
import contextvars
import inspect
import pickle
import subprocess
import sys
from collections import deque
from concurrent.futures import Future
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private.node import Node
from ray.data._internal.execution.operators import actor_pool_map_operator, map_operator
from ray.experimental import internal_kv
from ray.serve._private import router as serve_router
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.http_util import RequestIdMiddleware
from ray.serve._private.proxy import GenericProxy, HTTPProxy
from ray.serve._private.proxy_request_response import ASGIProxyRequest
from ray.serve.handle import DeploymentResponseGenerator
from ray.serve.request_router import FIFOMixin, RequestRouter

from cluster.placement import on_head
from deployments import ray_private
from deployments.request_id import detached
from deployments.router import AffinityRouter
from tests.core.test_architecture import SOURCES
from tests.manual import ROOT


def test_ray_init_takes_a_metrics_port_and_the_head_has_its_resource():
    (keyword,) = ray_private.metrics_port_option(1)
    assert f'kwargs.pop("{keyword}"' in inspect.getsource(ray.init)
    assert list(on_head()["ray_actor_options"]["resources"]) == [HEAD_NODE_RESOURCE_NAME]


def test_a_node_starts_its_unused_processes_by_the_methods_that_we_replace():
    starting = inspect.getsource(Node.start_head_processes) + inspect.getsource(Node.start_ray_processes)
    originals = dict(vars(Node))
    with ray_private.without_unused_processes():
        replaced = [name for name, method in vars(Node).items() if method is not originals[name]]
    assert len(replaced) == 3 and all(f"self.{name}(" in starting for name in replaced)
    assert dict(vars(Node)) == originals


def test_serves_client_takes_our_calls(monkeypatch):
    client = create_autospec(ServeControllerClient, instance=True)
    client.http_config = SimpleNamespace(host="::1")
    find_client = create_autospec(ray_private._get_global_client, return_value=client)
    monkeypatch.setattr(ray_private, "_get_global_client", find_client)
    assert isinstance(ServeControllerClient.http_config, property)
    assert ray_private.serve_is_running() and ray_private.serve_http_host() == "::1"
    assert ray_private.serve_details() is client.get_serve_details.return_value
    ray_private.deploy_apps("schema")
    client.deploy_apps.assert_called_once_with("schema")


def test_a_request_id_reaches_a_detached_context_and_no_other():
    request = contextvars.Context()
    request.run(ray_private.set_request_id, "mine")
    assert request.run(detached).run(ray_private.get_request_id) == "mine"
    assert contextvars.Context().run(ray_private.get_request_id) != "mine"


async def test_a_streaming_response_gives_its_references():
    response = create_autospec(DeploymentResponseGenerator, instance=True)
    assert await ray_private.object_refs(response) is response._to_object_ref_gen.return_value


def test_a_lent_reference_is_pickled_with_its_owner(monkeypatch):
    ref = ray.ObjectRef.from_random()
    assert hasattr(ray._raylet.CoreWorker, "serialize_object_ref")
    core_worker = SimpleNamespace(serialize_object_ref=lambda ref: (ref, b"", b""))
    monkeypatch.setattr(ray_private, "global_worker", SimpleNamespace(core_worker=core_worker))
    assert pickle.loads(ray_private.pickle_lending_refs({"pixels": [ref]})) == {"pixels": [ref]}
    core_worker.serialize_object_ref = lambda ref: (ref, b"the owner", b"")
    assert b"the owner" in ray_private.pickle_lending_refs(ref)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_replicas": 2}, ["a", "b"]),
        ({"num_replicas": 3}, []),
        ({"num_replicas": 2, "max_queued_requests": 5}, []),
        ({"autoscaling_config": {"min_replicas": 2, "max_replicas": 2}}, ["a", "b"]),
        ({"autoscaling_config": {"min_replicas": 1, "max_replicas": 2}}, []),
    ],
)
def test_a_handles_router_lists_the_replicas_of_a_fixed_deployment(config, expected):
    source = inspect.getsource(serve_router)
    for name in ("_asyncio_router", "_metrics_manager", "_deployment_config", "_request_router"):
        assert f"self.{name} = " in source
    assert isinstance(RequestRouter.curr_replicas, property)
    router = SimpleNamespace(
        _metrics_manager=SimpleNamespace(_deployment_config=DeploymentConfig(**config)),
        _request_router=SimpleNamespace(curr_replicas={ReplicaID(name, DeploymentID("d")): None for name in "ab"}),
    )
    handle = SimpleNamespace(is_initialized=True, _router=SimpleNamespace(_asyncio_router=router))
    assert ray_private.fixed_replicas(handle) == expected


async def test_the_proxy_offers_a_request_to_a_diversion_unless_it_has_a_timeout():
    assert "self.send_request_to_replica(" in inspect.getsource(GenericProxy)
    assert {"handle", "proxy_request"} < set(inspect.signature(HTTPProxy.send_request_to_replica).parameters)
    assert "self.request_timeout_s = " in inspect.getsource(GenericProxy.__init__)
    start = {"type": "http.response.start", "status": 429}

    async def respond():
        yield start

    def send(path, *headers):
        request = ASGIProxyRequest({"path": path, "headers": headers}, None, None)
        return proxy.send_request_to_replica(handle=None, proxy_request=request, request_id="id")

    proxy = SimpleNamespace(send_request_to_replica=lambda **_: "by handle", request_timeout_s=None)
    ray_private.divert_requests(RequestIdMiddleware(proxy), lambda _, scope, __: respond() if scope["path"] else None)
    assert [message async for message in send("/ours")] == [start, ray_private.ResponseStatus("429", is_error=True)]
    assert send("") == send("/ours", (b"x-request-timeout-seconds", b"1")) == "by handle"
    proxy.request_timeout_s = 1
    assert send("/ours") == "by handle"


@pytest.mark.parametrize(("received", "code"), [("http.disconnect", "499"), ("http.request", "503")])
async def test_a_diverted_request_without_a_response_is_charged_to_the_party_that_left(received, code):
    async def receive():
        return {"type": received}

    async def no_response(_, __, receive):
        await receive()
        for message in ():
            yield message

    proxy = SimpleNamespace(send_request_to_replica=None, request_timeout_s=None)
    ray_private.divert_requests(proxy, no_response)
    request = ASGIProxyRequest({"path": "/", "headers": []}, receive, None)
    statuses = [status async for status in proxy.send_request_to_replica(handle=None, proxy_request=request)]
    assert [status.code for status in statuses] == [code]


def test_a_replica_knows_its_deployments_limit_of_calls(monkeypatch):
    assert "_deployment_config" in ray.serve.context.ReplicaContext.__dataclass_fields__
    context = SimpleNamespace(_deployment_config=DeploymentConfig(max_ongoing_requests=7))
    monkeypatch.setattr(ray.serve, "get_replica_context", lambda: context)
    assert ray_private.max_ongoing_requests() == 7


def test_the_key_value_store_takes_our_calls(monkeypatch):
    for name in ("_internal_kv_put", "_internal_kv_list"):
        monkeypatch.setattr(internal_kv, name, create_autospec(getattr(internal_kv, name), return_value=[b"ab"]))
    ray_private.add_cluster_key("ab")
    assert ray_private.list_cluster_keys("a") == ["ab"]


def test_the_router_overrides_a_match_that_serve_still_calls():
    name = "_get_pending_request_matching_metadata"
    assert f"self.{name}(" in inspect.getsource(FIFOMixin)
    assert list(inspect.signature(getattr(FIFOMixin, name)).parameters) == ["self", "request_metadata"]
    assert "self._pending_requests_to_fulfill:" in inspect.getsource(RequestRouter.__init__)
    # The metadata of two calls from one HTTP request are equal.
    first, second = (SimpleNamespace(metadata={"id": 1}, future=Future()) for _ in range(2))
    router = SimpleNamespace(_pending_requests_to_fulfill=deque([first, second]))
    assert getattr(AffinityRouter, name)(router, second.metadata) is second


def test_ray_data_reads_the_properties_that_jobs_replace(monkeypatch):
    operator = actor_pool_map_operator.ActorPoolMapOperator
    for name in ("_data_context_ref", "_map_transformer_ref"):
        assert isinstance(getattr(operator, name), cached_property)
        assert f"self.{name}" in inspect.getsource(operator)
    assert isinstance(operator.data_context, property)
    assert "self._map_transformer = " in inspect.getsource(map_operator.MapOperator.__init__)

    stand_in = type("Operator", (), {"data_context": "context", "_map_transformer": "transformer"})
    monkeypatch.setattr(actor_pool_map_operator, "ActorPoolMapOperator", stand_in)
    ray_private.inline_actor_arguments()
    assert (stand_in()._data_context_ref, stand_in()._map_transformer_ref) == ("context", "transformer")


def test_a_serve_replica_imports_no_ray_data_or_pandas():
    program = "import gc, sys, graphs.preload, deployments.ray_private, deployments.model\n"
    program += "assert gc.isenabled() and not {'ray.data', 'pandas'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


NOT_RAYS = {"_exit", "_fields"}  # of os, and of a named tuple


def is_private(name):
    return name.startswith(("_", "internal_")) and (name.startswith("__ray") or not name.endswith("__"))


def private_uses(text):
    """Private names that a module imports from Ray, or uses without defining them, and those that it overrides."""
    nodes = list(ast.walk(ast.parse(text)))
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = methods | {node.attr for node in attributes if isinstance(node.ctx, ast.Store)} | NOT_RAYS
    names = {node.attr for node in attributes} - own
    names |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    names |= methods & {*dir(RequestRouter), *dir(FIFOMixin)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)
            names |= {part for path in paths if path[0] == "ray" for part in path}
    return sorted(filter(is_private, names))


@pytest.mark.parametrize(
    "line",
    [
        "from ray.serve.context import _get_global_client",
        "import ray.data._internal.util",
        "from ray.experimental import internal_kv",
        "response._to_object_ref()",
        "actor.__ray_ready__.remote()",
        "ray.init(_temp_dir='x')",
        "def _get_pending_request_matching_metadata(self): ...",
    ],
)
def test_a_private_use_is_noticed(line):
    assert private_uses(line)


def test_no_other_module_uses_a_private_name_of_rays():
    """The core imports no Ray, as test_architecture.py checks."""
    users = {str(path): private_uses(text) for path, text in SOURCES.items() if path.parts[0] != "triptych"}
    assert users.pop("deployments/ray_private.py")
    assert {path: names for path, names in users.items() if names} == {}
