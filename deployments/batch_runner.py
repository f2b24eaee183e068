"""Runs stored batches on the graph. Of the ingress replicas that share a home, the one with its lock does."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from deployments.api.errors import error_body
from triptych.batches.batches import Batches, Facts
from triptych.batches.input import Span
from triptych.errors import TriptychError, Unavailable

logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.5
_MOST_BATCHES = 4
# A replica that has died takes this long to come back.
RETRY_SECONDS = (5.0, 30.0, 120.0)

# From an endpoint, a body, the pages that are done, and a way to save one more, to the reply.
Answer = Callable[[str, Facts, list[Facts], Callable[[Facts], Awaitable[None]]], Awaitable[Facts]]


class BatchRunner:
    """`room` gives the number of requests that a batch keeps in flight, from its first request's model."""

    def __init__(self, batches: Batches, answer: Answer, room: Callable[[Any], int], most_bytes: int) -> None:
        self._batches, self._answer, self._room, self._most_bytes = batches, answer, room, most_bytes
        self._running: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        database = self._batches.database
        while not database.path.exists():  # noqa: ASYNC110 (another process may create it)
            await asyncio.sleep(_POLL_SECONDS)
        with (database.home / "runner.lock").open("a") as lock:
            try:
                while True:
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        await self._look()
                    except BlockingIOError:
                        pass
                    except Exception:
                        logger.exception("Batches are held up")
                        await asyncio.sleep(RETRY_SECONDS[0])
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                for task in self._running.values():
                    task.cancel()

    async def _look(self) -> None:
        """Takes each active batch one step further."""
        for batch in await asyncio.to_thread(self._batches.active):
            name, task = batch["id"], self._running.get(batch["id"])
            if batch["status"] == "validating":
                await asyncio.to_thread(self._batches.validate, batch, self._most_bytes)
            elif batch["status"] != "in_progress" or time.time() > batch["expires_at"] or (task and task.done()):
                if task and not self._running.pop(name).cancel():
                    task.result()  # If it failed, it starts again at the next look.
                await asyncio.to_thread(self._batches.finish, batch)
            elif not task and len(self._running) < _MOST_BATCHES:
                self._running[name] = asyncio.create_task(self._work(batch))

    async def _work(self, batch: Facts) -> None:
        if not (spans := await asyncio.to_thread(self._batches.pending, batch)):
            return
        first, waiting = await asyncio.to_thread(self._batches.request, batch, spans[0]), iter(spans)

        async def worker() -> None:
            for span in waiting:
                await self._request(batch, span)

        async with asyncio.TaskGroup() as workers:
            for _ in range(self._room(first["body"].get("model"))):
                workers.create_task(worker())

    async def _request(self, batch: Facts, span: Span) -> None:
        request = await asyncio.to_thread(self._batches.request, batch, span)

        async def save(page: Facts) -> None:
            await asyncio.to_thread(self._batches.add_page, batch, span.line, page)

        for pause in (*RETRY_SECONDS, None):
            pages = await asyncio.to_thread(self._batches.pages, batch, span.line)
            try:
                status, body = 200, await self._answer(batch["endpoint"], request["body"], pages, save)
            except Exception as error:
                if isinstance(error, Unavailable) and error.code != "model_load_failed" and pause:
                    await asyncio.sleep(pause)
                    continue
                if not isinstance(error, TriptychError):
                    logger.exception("A batch's request failed")
                status, body = error_body(error)
            break
        await asyncio.to_thread(self._batches.add_result, batch, span.line, request["custom_id"], status, body)
