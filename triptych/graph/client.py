"""The one client through which a task reaches its model's stages."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar

from triptych.errors import TriptychError
from triptych.graph.calls import Call, Ref, StageCall, StoredCall, StreamCall

T = TypeVar("T")
P = TypeVar("P")

Replies = AsyncGenerator[Any, None]
Send = Callable[[StageCall[Any, Any]], Replies]
# It gets the next link of the chain and a call, and yields the call's replies.
Middleware = Callable[[Send, StageCall[Any, Any]], Replies]


class Backend(Protocol):
    """Where a model's stages run: in Serve deployments, in a Ray Data actor, or in this process."""

    def has_stage(self, name: str) -> bool: ...

    def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]: ...

    async def put(self, value: P) -> Ref[P]: ...


class StageClient:
    """The first middleware is the outermost."""

    def __init__(self, backend: Backend, *middleware: Middleware) -> None:
        self.backend = backend
        self._send = chain(backend.send, *middleware)

    async def call(self, call: Call[Any, T]) -> T:
        return await only_reply(self._send(call))

    async def store(self, call: StoredCall[Any, T, P]) -> tuple[T, Ref[P]]:
        return await only_reply(self._send(call))

    def stream(self, call: StreamCall[Any, T]) -> AsyncGenerator[T, None]:
        """Closing the generator cancels the call."""
        return self._send(call)


class LocalBackend:
    """Stages in this process. A reference holds its value."""

    def __init__(self, stages: Mapping[str, Any]) -> None:
        self.stages = stages

    def has_stage(self, name: str) -> bool:
        return name in self.stages

    def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]:
        return call.replies(self.stages[call.stage])

    async def put(self, value: P) -> Ref[P]:
        return Ref(value)


def chain(send: Send, *middleware: Middleware) -> Send:
    for link in reversed(middleware):
        send = partial(link, send)
    return send


async def only_reply(replies: AsyncGenerator[T, None]) -> T:
    (reply,) = [reply async for reply in replies]
    return reply


async def errors_as_values(send: Send, call: StageCall[Any, Any]) -> Replies:
    """A replica's outermost middleware. Serve would log a raised error as a crash, though it is only a refusal."""
    try:
        async with aclosing(send(call)) as replies:
            async for reply in replies:
                yield reply
    except TriptychError as error:
        yield error


def raise_if_error(reply: T | TriptychError) -> T:
    """The caller's half of `errors_as_values`."""
    if isinstance(reply, TriptychError):
        raise reply
    return reply
