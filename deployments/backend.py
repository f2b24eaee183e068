"""The stage client's back end for Serve: calls go through deployment handles, and payloads through the object store."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, TypeVar

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.links.client import Link, LinkLost
from deployments.links.replicas import ReplicaLinks
from deployments.ray_private import get_request_id, object_refs
from triptych.errors import Interrupted, MediaLost, Unavailable
from triptych.graph.calls import Ref, StageCall, StoredCall, StreamCall
from triptych.graph.client import raise_if_error

T = TypeVar("T")

_UNAVAILABLE = (RayActorError, DeploymentUnavailableError, OutOfMemoryError, ReplicaUnavailableError, LinkLost)


class ServeBackend:
    """`handles` has the deployment that holds each of one model's stages. Its replicas are `StageServer`s."""

    def __init__(self, model: str, handles: Mapping[str, DeploymentHandle]) -> None:
        self._model = model
        self._handles = handles
        self._links: defaultdict[str, ReplicaLinks] = defaultdict(ReplicaLinks)

    def has_stage(self, name: str) -> bool:
        return name in self._handles

    async def put(self, value: T) -> Ref[T]:
        return await put_in_store(value)

    async def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]:
        """Leaving early cancels the call."""
        handle: Any = self._handles[call.stage]
        link = self._link_for(call)
        response: Any = link.call(get_request_id(), self._model, call) if link else self._remote(handle, call)
        try:
            if isinstance(call, StoredCall):
                yield await header_and_ref(await object_refs(response))
            elif isinstance(call, StreamCall):
                async for reply in response:
                    yield raise_if_error(reply)
            else:
                yield raise_if_error(await response)
        except _UNAVAILABLE as error:
            message = f"{handle.deployment_name} is unavailable ({type(error).__name__}); see the server's log."
            kind = Unavailable if isinstance(error, DeploymentUnavailableError) else Interrupted
            raise kind(message, "stage_unavailable") from error
        except ObjectLostError as error:
            raise lost() from error
        except (asyncio.CancelledError, GeneratorExit):
            response.cancel()
            raise

    def _link_for(self, call: StageCall[Any, Any]) -> Link | None:
        """Only Serve's router chooses between a stage's replicas. Of the stages, only a `DecoderReplica` listens."""
        if not isinstance(call, StreamCall):
            return None
        links = self._links[call.stage].to_all(self._handles[call.stage])
        return links[0] if len(links) == 1 else None

    def _remote(self, handle: Any, call: StageCall[Any, Any]) -> Any:
        if call.affinity_key:
            handle = handle.options(session_id=call.affinity_key)
        if isinstance(call, StoredCall):
            return handle.options(stream=True).store.remote(self._model, call)
        if isinstance(call, StreamCall):
            return handle.options(stream=True).stream.remote(self._model, call)
        return handle.call.remote(self._model, call)


async def put_in_store(value: T) -> Ref[T]:
    return Ref(stored=_StoredObject(await asyncio.to_thread(ray.put, value)))


async def header_and_ref(items: Any) -> Any:
    """The payload is the stream's second item, and is never fetched. The caller owns it, so it outlives the replica."""
    # Until the call has ended, its next item could be its failure, and waiting for an item would fetch it.
    await items.completed()
    header = raise_if_error(await (await anext(items)))
    return header, Ref(stored=_StoredObject(await anext(items)))


class _StoredObject:
    def __init__(self, object_ref: Any) -> None:
        self._object_ref = object_ref

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._object_ref.__await__())
        except ObjectLostError as error:
            raise lost() from error


def lost() -> MediaLost:
    return MediaLost("An image, a clip or its embeddings were lost with the node that held them.", "media_lost")
