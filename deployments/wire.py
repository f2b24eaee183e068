"""Calls between deployments.

A caller's error travels as a value, because Serve would log a raised one as a crash. A reply with a large payload is
a stream of two items, a header and then the payload, so that the caller can keep the payload by reference, unread.
The caller owns that reference, so it outlives the replica that made it.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, ObjectLostError, OutOfMemoryError
from ray.serve.exceptions import DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle

from triptych.errors import TriptychError, Unavailable
from triptych.media.store import Held

MEDIA_LOST = "media_lost"


async def call(handle: DeploymentHandle, method: str, *args: Any) -> Any:
    response: Any = getattr(handle, method).remote(*args)
    with _outages(handle):
        return _checked(await response)


async def stream(handle: DeploymentHandle, method: str, *args: Any) -> AsyncGenerator[Any, None]:
    with _streaming(handle, method, args) as response:
        async for item in response:
            yield _checked(item)


async def hold(handle: DeploymentHandle, method: str, *args: Any) -> Held:
    with _streaming(handle, method, args) as response:
        references = await response._to_object_ref_gen()
        medium, size = _checked(await (await anext(references)))
        (payload,) = [reference async for reference in references]
        return Held(medium, payload, size)


async def receive(reference: Any) -> Any:
    try:
        return await reference
    except ObjectLostError as error:
        raise Unavailable(
            "An image was lost with the node that held it. Send the request again.", MEDIA_LOST
        ) from error


def _checked(value: Any) -> Any:
    if isinstance(value, TriptychError):
        raise value
    return value


@contextmanager
def _streaming(handle: DeploymentHandle, method: str, args: tuple[Any, ...]) -> Iterator[Any]:
    response = handle.options(method_name=method, stream=True).remote(*args)
    with _outages(handle):
        try:
            yield response
        except BaseException:
            response.cancel()
            raise


@contextmanager
def _outages(handle: DeploymentHandle) -> Iterator[None]:
    try:
        yield
    except (
        ActorDiedError,
        ActorUnavailableError,
        DeploymentUnavailableError,
        OutOfMemoryError,
        ReplicaUnavailableError,
    ) as error:
        message = f"{handle.deployment_name} is unavailable ({type(error).__name__}); see the server's log."
        raise Unavailable(message, "stage_unavailable") from error
