"""The replica's end of a link."""

import asyncio
import contextvars
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from deployments.links.frames import Connection, Kind

logger = logging.getLogger("ray.serve")

Reply = Callable[[Any], None]
# It gets a `Reply`, and then the call's arguments.
Handler = Callable[..., Awaitable[None]]


class LinkServer:
    """Each call is a task, which is cancelled if its caller leaves or dies."""

    def __init__(self, path: Path, handler: Handler) -> None:
        self._path = path
        self._handler = handler
        self._calls: dict[Connection, dict[int, asyncio.Task[None]]] = {}
        # It listens before its replica is listed as running, because a caller tries to connect only once.
        try:
            listener = _listen(path)
        except OSError as error:
            logger.warning(f"Calls to this replica will be slower, because it cannot listen at {path}: {error}")
            self._server = None
        else:
            starting = asyncio.start_unix_server(self._serve, sock=listener)
            self._server = asyncio.create_task(starting, context=contextvars.Context())

    async def drain(self) -> None:
        """Waits for the calls to end, and then closes. Serve waits only for the calls that came through it."""
        if self._server is None:
            return
        (await self._server).close()
        self._path.unlink(missing_ok=True)
        while tasks := [task for calls in self._calls.values() for task in calls.values()]:
            await asyncio.wait(tasks)
        await asyncio.gather(*(connection.close() for connection in self._calls))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        calls = self._calls[connection] = {}
        try:
            async for kind, number, data in connection.frames():
                if kind == Kind.CALL:
                    calls[number] = asyncio.create_task(self._run(connection, number, data))
                    calls[number].add_done_callback(partial(self._finish, connection, calls, number))
                elif number in calls:
                    calls[number].cancel()
        finally:
            del self._calls[connection]
            for task in calls.values():
                task.cancel()
            await connection.close()

    async def _run(self, connection: Connection, number: int, data: bytes) -> None:
        def reply(value: Any) -> None:
            connection.send(Kind.REPLY, number, pickle.dumps(value))

        try:
            await self._handler(reply, *pickle.loads(data))
        except Exception:
            # Here, the log still has the request's id.
            logger.exception("Request failed.")
            raise

    def _finish(
        self, connection: Connection, calls: dict[int, asyncio.Task[None]], number: int, task: asyncio.Task[None]
    ) -> None:
        del calls[number]
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            connection.send(Kind.FAILURE, number, ascii(error).encode())
        else:
            connection.send(Kind.END, number)


def _listen(path: Path) -> socket.socket:
    """Whoever can connect can run code here, so only this user may enter the socket's folder."""
    path.parent.mkdir(0o700, exist_ok=True)
    path.parent.chmod(0o700)
    return socket.create_server(str(path), family=socket.AF_UNIX)
