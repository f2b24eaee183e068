"""A call to a stage is a small typed object. It names its stage, holds its arguments, and says what to run there.

So a new operation is one class, and mypy checks both its use by the task and its use of the stage. Calls are pickled,
and the ingress imports their modules, which must therefore import torch only under `TYPE_CHECKING`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, ClassVar, Generic, Self, TypeVar

S = TypeVar("S")  # the stage that runs a call
T = TypeVar("T")  # a reply
P = TypeVar("P")  # a large payload


class Ref(Generic[P]):
    """A large value, such as pixels or embeddings, that a task passes from stage to stage without reading it.

    In a Serve graph the value is in Ray's object store, and may be lost with its node. `rebuild` then makes it again.
    """

    def __init__(self, value: P | None = None, stored: Awaitable[P] | None = None) -> None:
        self._value: Any = value
        self._stored = stored
        self.rebuild: Callable[[], Awaitable[Ref[P]]] | None = None
        # How often it has been rebuilt.
        self.version = 0
        self._rebuilding = asyncio.Lock()

    async def get(self) -> P:
        return self._value if self._stored is None else await self._stored

    async def restore(self, lost_version: int) -> None:
        """Several calls may share a reference, and all find it lost. It is rebuilt once for all of them."""
        async with self._rebuilding:
            if self.rebuild and self.version == lost_version:
                rebuilt = await self.rebuild()
                self._value = rebuilt._value
                self._stored = rebuilt._stored
                self.version += 1

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the value travels. `rebuild` holds the task's client, and stays with the task."""
        return Ref, (self._value, self._stored)


class StageCall(ABC, Generic[S, T]):
    """What the middleware knows of any call. Subclass `Call`, `StoredCall` or `StreamCall`, as a frozen dataclass."""

    stage: ClassVar[str]
    # A live request waits for this call before its first token, so batches give way until it has a reply.
    precedes_first_token: ClassVar[bool] = False
    # In a batch, this call waits while live requests are on the way to their first token.
    gives_way: ClassVar[bool] = False

    @abstractmethod
    def replies(self, stage: S) -> AsyncGenerator[T, None]: ...

    @property
    def working_stage(self) -> str:
        """The stage that is named when this call is retried. It differs for a call that `stage` only passes on."""
        return self.stage

    @property
    def affinity_key(self) -> str:
        """Calls with the same key go to the same replica, if it has room."""
        return ""

    def in_background(self) -> Self:
        """The call as a batch makes it."""
        return self

    def refs(self) -> list[Ref[Any]]:
        fields = [value if isinstance(value, list) else [value] for value in vars(self).values()]
        return [value for values in fields for value in values if isinstance(value, Ref)]

    def resumable(self, send: Callable[[Self], AsyncGenerator[T, None]]) -> Callable[[], AsyncGenerator[T, None]]:
        """Returns a function that makes one attempt, and gives only the replies that earlier attempts have not.

        By default each attempt starts again from the beginning, which suits a call whose replies are deterministic.
        """
        delivered = 0

        async def attempt() -> AsyncGenerator[T, None]:
            nonlocal delivered
            received = 0
            async with aclosing(send(self)) as replies:
                async for reply in replies:
                    received += 1
                    if received > delivered:
                        delivered = received
                        yield reply

        return attempt


class Call(StageCall[S, T]):
    """A call with one reply."""

    @abstractmethod
    async def run(self, stage: S) -> T: ...

    async def replies(self, stage: S) -> AsyncGenerator[T, None]:
        yield await self.run(stage)


class StoredCall(StageCall[S, tuple[T, Ref[P]]]):
    """A call whose reply is a small header and a large payload. The caller gets a reference to the payload."""

    @abstractmethod
    async def run(self, stage: S) -> tuple[T, P]: ...

    async def replies(self, stage: S) -> AsyncGenerator[tuple[T, Ref[P]], None]:
        header, payload = await self.run(stage)
        yield header, Ref(payload)


class StreamCall(StageCall[S, T]):
    """A call with many replies. Closing the generator that `replies` returns must stop the work."""
