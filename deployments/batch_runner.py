"""Runs stored batches on the graph. Of the ingress replicas that share a home, the one with its lock does."""

import asyncio
import fcntl
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import IO, Any, TypeVar

from deployments.api.errors import error_body
from deployments.request_id import name_request
from triptych.batches.batches import Batches, Facts
from triptych.batches.input import Span
from triptych.errors import Overloaded, TriptychError, Unavailable

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

_POLL_SECONDS = 0.5
_MOST_BATCHES = 4
# For a model that has failed to load, say. A call whose replica dies is tried again further down.
RETRY_SECONDS = (5.0, 30.0, 120.0)

# From an endpoint, a body, the pages that are done, and a way to save one more, to the reply.
Answer = Callable[[str, Facts, list[Facts], Callable[[Facts], Awaitable[None]]], Awaitable[Facts]]


class BatchRunner:
    """`room` gives the number of requests that a batch keeps in flight, from its first request's model."""

    def __init__(self, batches: Batches, answer: Answer, room: Callable[[Any], int], most_bytes: int) -> None:
        self._batches, self._answer, self._room, self._most_bytes = batches, answer, room, most_bytes
        self._running: dict[str, asyncio.Task[None]] = {}
        self._thread = ThreadPoolExecutor(1, "batches")

    async def run(self) -> None:
        database = self._batches.database
        while not database.path.exists():  # noqa: ASYNC110 (another process may create it)
            await asyncio.sleep(_POLL_SECONDS)
        with (database.home / "runner.lock").open("a") as lock:
            while not _takes(lock):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            try:
                async with _logged():
                    await asyncio.to_thread(self._batches.files.sweep)
                while True:
                    async with _logged():
                        for batch in await self._stored(self._batches.active):
                            async with _logged():
                                await self._advance(batch)
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                for task in self._running.values():
                    task.cancel()

    async def _stored(self, call: Callable[..., T], *arguments: Any) -> T:
        """In one thread of its own, so that these calls neither fight for the database nor hold up live requests."""
        return await asyncio.wrap_future(self._thread.submit(call, *arguments))

    async def _advance(self, batch: Facts) -> None:
        name, task = batch["id"], self._running.get(batch["id"])
        try:
            if batch["status"] == "validating":
                await asyncio.to_thread(self._batches.validate, batch, self._most_bytes)
            elif batch["status"] != "in_progress" or time.time() > batch["expires_at"] or (task and task.done()):
                if task and not self._running.pop(name).cancel():
                    task.result()  # If it failed, it starts again at the next look.
                await asyncio.to_thread(self._batches.finish, batch)
            elif not task and len(self._running) < _MOST_BATCHES:
                self._running[name] = asyncio.create_task(self._work(batch))
        except FileNotFoundError:
            await self._stored(self._batches.abandon, batch)

    async def _work(self, batch: Facts) -> None:
        if not (spans := await self._stored(self._batches.pending, batch)):
            return
        first, waiting = await self._stored(self._batches.request, batch, spans[0]), iter(spans)

        async def worker() -> None:
            for span in waiting:
                await self._request(batch, span)

        async with asyncio.TaskGroup() as workers:
            for _ in range(self._room(first["body"].get("model"))):
                workers.create_task(worker())

    async def _request(self, batch: Facts, span: Span) -> None:
        request = await self._stored(self._batches.request, batch, span)
        name_request(f"{batch['id']}:{span.line}")

        async def save(page: Facts) -> None:
            await self._stored(self._batches.add_page, batch, span.line, page)

        pauses, before = iter(RETRY_SECONDS), 0
        while True:
            if len(pages := await self._stored(self._batches.pages, batch, span.line)) > before:
                pauses, before = iter(RETRY_SECONDS), len(pages)
            try:
                status, body = 200, await self._answer(batch["endpoint"], request["body"], pages, save)
            except Exception as error:
                if isinstance(error, Unavailable | Overloaded) and (pause := next(pauses, None)):
                    await asyncio.sleep(pause)
                    continue
                if not isinstance(error, TriptychError):
                    logger.exception("A batch's request failed")
                status, body = error_body(error)
            break
        await self._stored(self._batches.add_result, batch, span.line, request["custom_id"], status, body)


def _takes(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@asynccontextmanager
async def _logged() -> AsyncIterator[None]:
    """A fault, such as a full disk, holds up only what is inside, which is tried again."""
    try:
        yield
    except Exception:
        logger.exception("A batch is held up")
        await asyncio.sleep(RETRY_SECONDS[0])
