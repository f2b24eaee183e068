"""Every use of Ray's private names. After an upgrade, tests/core/test_ray_private.py shows which of them have moved."""

import copyreg
import io
import pickle
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property
from typing import Any

import ray
from ray import serve
from ray._private.node import Node
from ray._private.serialization import _object_ref_deserializer
from ray._private.worker import global_worker
from ray.experimental import internal_kv
from ray.serve._private.proxy_request_response import ResponseStatus
from ray.serve.context import _get_global_client, _get_serve_request_context, _RequestContext, _serve_request_context
from ray.serve.request_router import FIFOMixin
from ray.serve.schema import ServeDeploySchema
from starlette.types import Message, Receive, Scope

_KV_NAMESPACE = b"triptych"
# Ray would itself move an argument of over 100 KiB to the object store, and there nothing would keep it alive.
_MAX_INLINE_BYTES = 80_000
_UNUSED_PROCESSES = ("start_monitor", "start_log_monitor", "start_api_server")
# With one of these, a request asks for something that only Serve's own way to a replica does.
_SERVE_HEADERS = {b"x-request-timeout-seconds", b"x-request-disconnect-disabled"}

# It gets a deployment's handle and a request. It returns the response's messages, or None to leave that to Serve.
Diversion = Callable[[Any, Scope, Receive], AsyncGenerator[Message, None] | None]


def metrics_port_option(port: int | None) -> dict[str, Any]:
    """The keyword argument by which `ray.init` takes the port for Prometheus."""
    return {"_metrics_export_port": port}


@contextmanager
def without_unused_processes() -> Iterator[None]:
    """While it is open, `ray.init` starts no autoscaler, log monitor or dashboard head, for which it has no options.

    One machine has no nodes to add, we print no worker's log, and without its pages the head only reports usage.
    """
    originals = {name: getattr(Node, name) for name in _UNUSED_PROCESSES}
    for name in originals:
        setattr(Node, name, lambda *_args, **_options: None)
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(Node, name, method)


def serve_is_running() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def serve_http_host() -> str | None:
    return _client().http_config.host


def serve_details() -> dict[str, Any]:
    """What Serve's REST API returns. The public `serve.status` takes 0.1 s of a core, to validate every config anew."""
    return _client().get_serve_details()


def deploy_apps(schema: ServeDeploySchema) -> None:
    """Deploys a config file's applications, as `serve deploy` does, but without the dashboard."""
    _client().deploy_apps(schema)


def _client() -> Any:
    return _get_global_client()


def get_request_id() -> str:
    return _get_serve_request_context().request_id


def set_request_id(request_id: str) -> None:
    """Starts a new request in the current context. Serve passes its id on with each call through a handle."""
    _serve_request_context.set(_RequestContext(request_id=request_id))  # type: ignore[arg-type]


async def object_refs(response: Any) -> Any:
    """Turns a handle's streaming response into a generator of object references, so that no item is fetched."""
    return await response._to_object_ref_gen()


def pickle_lending_refs(value: Any) -> bytes:
    """Pickles a value with references into the object store. The caller must keep those until the reader is done.

    Ray's own pickler would keep each object for as long as this process lives, since it cannot tell when that is.
    """
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, ray.ObjectRef: _lend}
    pickler.dump(value)
    return file.getvalue()


def _lend(ref: Any) -> Any:
    ref, owner, status = global_worker.core_worker.serialize_object_ref(ref)  # type: ignore[attr-defined]
    return _object_ref_deserializer, (ref.binary(), ref.call_site(), owner, status, ref.tensor_transport())


def fixed_replicas(handle: Any) -> list[str]:
    """The ids of a deployment's replicas, if their number is fixed and all of them run.

    An unused handle has none. Neither has a deployment with `max_queued_requests`, which only Serve's router enforces.
    """
    if not handle.is_initialized:
        return []
    router = handle._router._asyncio_router
    config = router._metrics_manager._deployment_config
    if config is None or config.max_queued_requests != -1 or router._request_router is None:
        return []
    replicas = [replica.unique_id for replica in list(router._request_router.curr_replicas)]
    scaling = config.autoscaling_config
    sizes = {scaling.min_replicas, scaling.max_replicas} if scaling else {config.num_replicas}
    return replicas if sizes == {len(replicas)} else []


def max_ongoing_requests() -> int:
    """This replica's limit, with any override from the config's `deployments` key."""
    return int(serve.get_replica_context()._deployment_config.max_ongoing_requests)


def divert_requests(app: Any, diversion: Diversion) -> None:
    """Offers `diversion` each request that the proxy inside the middleware `app` is about to send to a replica.

    Serve has no hook there. A middleware that answered by itself would bypass the proxy's routes, metrics and log.
    """
    while app is not None and not hasattr(app, "send_request_to_replica"):
        app = getattr(app, "_app", None) or getattr(app, "app", None)
    if app is None:
        return
    send_by_handle = app.send_request_to_replica

    def send(*, handle: Any, proxy_request: Any, **others: Any) -> Any:
        needs_serve = app.request_timeout_s or any(name in _SERVE_HEADERS for name, _ in proxy_request.headers)
        has_left = False

        async def receive() -> Message:
            nonlocal has_left
            message: Message = await proxy_request.receive()
            has_left = message["type"] == "http.disconnect"
            return message

        if not needs_serve and (messages := diversion(handle, proxy_request.scope, receive)):
            return _with_status(messages, lambda: has_left)
        return send_by_handle(handle=handle, proxy_request=proxy_request, **others)

    app.send_request_to_replica = send


async def _with_status(
    messages: AsyncGenerator[Message, None], client_has_left: Callable[[], bool]
) -> AsyncGenerator[Any, None]:
    """The proxy wants a status last, for its metrics. With no response, either the client or the replica has gone."""
    code = 0
    async with aclosing(messages):
        async for message in messages:
            code = message.get("status", code)
            yield message
    code = code or (499 if client_has_left() else 503)
    yield ResponseStatus(code=str(code), is_error=code >= 400)


def add_cluster_key(key: str) -> None:
    """The key stays in Ray's key-value store for as long as the cluster runs."""
    internal_kv._internal_kv_put(key, b"", namespace=_KV_NAMESPACE)


def list_cluster_keys(prefix: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=_KV_NAMESPACE)]


class PerCallFIFOMixin(FIFOMixin):
    """Gives a chosen replica to the very call that it was chosen for.

    Serve's own match is by an id that all the calls of one HTTP request share, such as those for a document's pages.
    """

    def _get_pending_request_matching_metadata(self, request_metadata: Any = None) -> Any:
        for pending in self._pending_requests_to_fulfill:
            if pending.metadata is request_metadata and not pending.future.done():
                return pending
        return None


def inline_actor_arguments() -> None:
    """Gives Ray Data's actors their constructor arguments by value, so that a restart needs no stored object.

    Ray Data puts those arguments in the object store, and Ray Core then warns that a restart may fail
    (ray-project/ray#57733). No option changes that, so the job commands replace two private properties in their own
    process. The jobs' Python API does not.
    """
    # Serve's replicas import this module too, and must not pay for importing Ray Data.
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

    properties = {
        "_data_context_ref": cached_property(lambda operator: _inline(operator.data_context)),
        "_map_transformer_ref": cached_property(lambda operator: _inline(operator._map_transformer)),
    }
    for name, replacement in properties.items():
        replacement.__set_name__(ActorPoolMapOperator, name)
        setattr(ActorPoolMapOperator, name, replacement)


def _inline(value: Any) -> Any:
    return value if len(ray.cloudpickle.dumps(value)) < _MAX_INLINE_BYTES else ray.put(value)
