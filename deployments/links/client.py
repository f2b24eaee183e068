"""The caller's end of a link."""

import asyncio
import contextvars
import itertools
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from deployments.links.frames import Connection, Kind
from deployments.ray_private import pickle_lending_refs


class LinkLost(Exception):
    """The replica has ended."""


class CallFailed(Exception):
    """The replica's handler raised an error, which is in that replica's log."""


class Link:
    """It connects in the background, once. `is_open` stays false if nothing listens at `path`."""

    def __init__(self, path: Path) -> None:
        self._connection: Connection | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, LinkCall] = {}
        self._reading = asyncio.create_task(self._read(path), context=contextvars.Context())

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def num_calls(self) -> int:
        return len(self._calls)

    def call(self, *arguments: Any) -> "LinkCall":
        """The caller must keep any reference into Ray's object store until the call ends. A reply cannot hold one."""
        if self._connection is None:
            raise LinkLost
        number = next(self._numbers)
        self._connection.send(Kind.CALL, number, pickle_lending_refs(arguments))
        self._calls[number] = LinkCall(self, number)
        return self._calls[number]

    def cancel(self, number: int) -> None:
        if self._connection and (call := self._calls.pop(number, None)):
            self._connection.send(Kind.CANCEL, number)
            call.frames.put_nowait((Kind.END, b""))

    async def _read(self, path: Path) -> None:
        with suppress(OSError):
            self._connection = Connection(*await asyncio.open_unix_connection(path))
        if (connection := self._connection) is None:
            return
        try:
            async for kind, number, data in connection.frames():
                call = self._calls.get(number) if kind == Kind.REPLY else self._calls.pop(number, None)
                if call:
                    call.frames.put_nowait((kind, data))
        finally:
            self._connection = None
            for call in self._calls.values():
                call.frames.put_nowait((None, b""))
            self._calls.clear()
            await connection.close()


class LinkCall:
    """An iterator over a call's replies."""

    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number
        # Each has a kind and data. The kind is None if the link was lost.
        self.frames: asyncio.Queue[tuple[int | None, bytes]] = asyncio.Queue()

    def cancel(self) -> None:
        """Stops the replica's work, and ends the iteration. It does nothing to a call that has ended."""
        self._link.cancel(self._number)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        kind, data = await self.frames.get()
        if kind == Kind.REPLY:
            return pickle.loads(data)
        if kind == Kind.END:
            raise StopAsyncIteration
        raise CallFailed(data.decode()) if kind == Kind.FAILURE else LinkLost
