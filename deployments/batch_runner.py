"""Runs stored batches on the graph. Of the ingress replicas that share a home, the one with its lock does."""

import asyncio
import fcntl
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from deployments.api.errors import error_body
from deployments.loading import WAITS_FOR_HUB, WILL_RETRY
from deployments.ray_private import set_request_id
from triptych.batches.batches import Batches, Facts
from triptych.batches.input import Span, fault
from triptych.errors import Overloaded, TriptychError, Unavailable

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

_POLL_SECONDS = 0.5
_MOST_BATCHES = 4
# A call whose replica dies is tried again further down, without these pauses.
RETRY_SECONDS = (5.0, 30.0, 120.0)
# These errors say that a model is down, which is no fault of the request that met them.
_OUTAGE_CODES = ("model_load_failed", "stage_unavailable")

# From an endpoint, a body, the pages that are done, and a way to save one more, to the reply.
Answer = Callable[[str, Facts, list[Facts], Callable[[Facts], Awaitable[None]]], Awaitable[Facts]]


@dataclass
class _Outages:
    """The error of each model that holds up a batch, and the model of each line that has been read."""

    errors: dict[str, Unavailable] = field(default_factory=dict)
    models: dict[int, str] = field(default_factory=dict)

    def faults(self) -> list[Facts]:
        return [fault(str(error.code), error.message) for error in self.errors.values()]


class BatchRunner:
    """`room` gives the number of requests that a batch keeps in flight, from its first request's model."""

    def __init__(self, batches: Batches, answer: Answer, room: Callable[[Any], int], most_bytes: int) -> None:
        self._batches, self._answer, self._room, self._most_bytes = batches, answer, room, most_bytes
        self._running: dict[str, asyncio.Task[None]] = {}
        # These batches wait for a model, and leave their place to others meanwhile.
        self._paused: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "batches")

    async def run(self) -> None:
        """Ends only when it is cancelled."""
        while True:
            async with self._reporting(None):
                await self._run_with_lock()

    async def _run_with_lock(self) -> None:
        database = self._batches.database
        while not database.path.exists():  # noqa: ASYNC110 (another process may create it)
            await asyncio.sleep(_POLL_SECONDS)
        with (database.home / "runner.lock").open("a") as lock:
            while not _takes(lock):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            try:
                async with self._reporting([]):
                    await asyncio.to_thread(self._batches.files.sweep)
                while True:
                    async with self._reporting([]):
                        for batch in await self._stored(self._batches.active):
                            async with self._reporting([batch]):
                                await self._advance(batch)
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                while self._running:
                    self._running.popitem()[1].cancel()

    @asynccontextmanager
    async def _reporting(self, batches: list[Facts] | None) -> AsyncIterator[None]:
        """Logs a fault, such as a full disk, and shows it in the `errors` of `batches`, or with None of all."""
        try:
            yield
        except Exception as error:
            logger.exception("A batch is held up")
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            cause = fault("runner_failed", f"The batch runner failed ({type(error).__name__}: {error}). {WILL_RETRY}.")
            # If the database is what failed, the batch routes report that themselves.
            with suppress(Exception):
                for batch in await self._stored(self._batches.active) if batches is None else batches:
                    await self._stored(self._batches.set_errors, batch, [cause])
            await asyncio.sleep(RETRY_SECONDS[0])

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
            elif not task and len(self._running.keys() - self._paused) < _MOST_BATCHES:
                self._running[name] = asyncio.create_task(self._work(batch))
        except FileNotFoundError:
            await self._stored(self._batches.abandon, batch)

    async def _work(self, batch: Facts) -> None:
        """Returns when each request has a result, or when the models of the rest are given up."""
        await self._stored(self._batches.set_errors, batch, [])
        outages, pauses, before = _Outages(), iter(RETRY_SECONDS), 0
        while spans := await self._stored(self._batches.pending, batch):
            if len(spans) != before:
                pauses, before = iter(RETRY_SECONDS), len(spans)
            await self._run_requests(batch, spans, outages)
            if not outages.errors:
                return
            errors = outages.errors.values()
            if any(WAITS_FOR_HUB in error.message for error in errors):
                pause = RETRY_SECONDS[0]
            elif all(map(_is_final, errors)) or not (pause := next(pauses, 0)):
                return
            self._paused.add(batch["id"])
            try:
                await asyncio.sleep(pause)
            finally:
                self._paused.discard(batch["id"])

    async def _run_requests(self, batch: Facts, spans: list[Span], outages: _Outages) -> None:
        """One pass over `spans`. Once a model is found to be down, its requests are left pending."""
        first, waiting = await self._stored(self._batches.request, batch, spans[0]), iter(spans)
        down: set[str] = set()

        async def worker() -> None:
            for span in waiting:
                if outages.models.get(span.line) in down:
                    continue
                request = await self._stored(self._batches.request, batch, span)
                model = outages.models[span.line] = str(request["body"].get("model"))
                if model in down:
                    continue
                if error := await self._request(batch, span, request):
                    down.add(model)
                    outages.errors[model] = error
                elif model in down or not outages.errors.pop(model, None):
                    continue
                await self._stored(self._batches.set_errors, batch, outages.faults())

        async with asyncio.TaskGroup() as workers:
            for _ in range(self._room(first["body"].get("model"))):
                workers.create_task(worker())

    async def _request(self, batch: Facts, span: Span, request: Facts) -> Unavailable | None:
        """Stores the request's result. If its model is down, it returns that error instead."""
        set_request_id(f"{batch['id']}:{span.line}")

        async def save(page: Facts) -> None:
            await self._stored(self._batches.add_page, batch, span.line, page)

        pauses, before = iter(RETRY_SECONDS), 0
        while True:
            if len(pages := await self._stored(self._batches.pages, batch, span.line)) > before:
                pauses, before = iter(RETRY_SECONDS), len(pages)
            try:
                status, body = 200, await self._answer(batch["endpoint"], request["body"], pages, save)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                # Serve cancelled the call, and no one cancelled this worker, which must not end unseen.
                return Unavailable("A call to the model was cancelled.", "stage_unavailable")
            except Exception as error:
                if isinstance(error, Unavailable) and error.code in _OUTAGE_CODES:
                    return error
                if isinstance(error, Unavailable | Overloaded) and (pause := next(pauses, None)):
                    await asyncio.sleep(pause)
                    continue
                if not isinstance(error, TriptychError):
                    logger.exception("A batch's request failed")
                status, body = error_body(error)
            break
        await self._stored(self._batches.add_result, batch, span.line, request["custom_id"], status, body)
        return None


def _is_final(error: Unavailable) -> bool:
    return error.code == "model_load_failed" and WILL_RETRY not in error.message


def _takes(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
