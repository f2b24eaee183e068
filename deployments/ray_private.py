"""Every use of Ray's private names. After an upgrade, tests/core/test_ray_private.py shows which of them have moved."""

from functools import cached_property
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.serve.context import _get_global_client, _get_serve_request_context, _RequestContext, _serve_request_context
from ray.serve.request_router import FIFOMixin
from ray.serve.schema import ServeDeploySchema

_KV_NAMESPACE = b"triptych"
# Ray would itself move an argument of over 100 KiB to the object store, and there nothing would keep it alive.
_MAX_INLINE_BYTES = 80_000


def metrics_port_option(port: int | None) -> dict[str, Any]:
    """The keyword argument by which `ray.init` takes the port for Prometheus."""
    return {"_metrics_export_port": port}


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
    # Serve's replicas import this module too, and must not pay for gc_paused Ray Data.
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
