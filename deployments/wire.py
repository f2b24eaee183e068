"""Calls between deployments.

A caller's error travels as a value, because Serve would log a raised one as a crash. A reply with a large payload is
a stream of two items, a header and then the payload, so that the caller can keep the payload by reference, unread.
The caller owns that reference, so it outlives the replica that made it.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle

from triptych.errors import Interrupted, MediaLost, TriptychError, Unavailable
from triptych.media.store import CacheEntry


async def call(handle: DeploymentHandle, method: str, *args: Any) -> Any:
    with _calling(handle, method, args, stream=False) as response:
        return _checked(await response)


async def stream(handle: DeploymentHandle, method: str, *args: Any) -> AsyncGenerator[Any, None]:
    with _calling(handle, method, args, stream=True) as response:
        async for item in response:
            yield _checked(item)


async def hold(handle: DeploymentHandle, method: str, *args: Any) -> CacheEntry:
    (media_info, size), payload = await keep(handle, method, *args)
    return CacheEntry(media_info, payload, size)


async def keep(handle: DeploymentHandle, method: str, *args: Any) -> tuple[Any, Any]:
    """The header, and a reference to the payload."""
    with _calling(handle, method, args, stream=True) as response:
        references = await response._to_object_ref_gen()
        # Until the call has ended, its next item could be its failure, and waiting for an item would fetch it.
        await references.completed()
        return _checked(await (await anext(references))), await anext(references)


async def receive(reference: Any) -> Any:
    try:
        return await reference
    except ObjectLostError as error:
        raise _lost() from error


def _lost() -> MediaLost:
    return MediaLost("A medium was lost with the node that held it.", "media_lost")


def _checked(value: Any) -> Any:
    if isinstance(value, TriptychError):
        raise value
    return value


@contextmanager
def _calling(handle: DeploymentHandle, method: str, args: tuple[Any, ...], stream: bool) -> Iterator[Any]:
    """Leaving early cancels the call."""
    response = handle.options(method_name=method, stream=stream).remote(*args)
    try:
        yield response
    except (RayActorError, DeploymentUnavailableError, OutOfMemoryError, ReplicaUnavailableError) as error:
        message = f"{handle.deployment_name} is unavailable ({type(error).__name__}); see the server's log."
        kind = Unavailable if isinstance(error, DeploymentUnavailableError) else Interrupted
        raise kind(message, "stage_unavailable") from error
    except ObjectLostError as error:
        raise _lost() from error
    except (asyncio.CancelledError, GeneratorExit):
        response.cancel()
        raise
