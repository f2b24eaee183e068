"""Middleware that tries a call again after its replica has died, or after its inputs were lost with their node."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from triptych.errors import Abandoned, Interrupted, MediaLost
from triptych.graph.calls import Ref, StageCall, StoredCall
from triptych.graph.client import Replies, Send, only_reply

# However much progress a call makes between failures, it gets at most this many times `max_retries`.
_MAX_FAILURES_PER_RETRY = 3
# A final retry that has run this long without a crash lets the next one begin.
_FINAL_RETRY_SECONDS = 30


class Retry:
    """A call is abandoned once `max_retries` retries in a row have died without a reply.

    Each stage gets one final retry at a time, so a request that crashes a replica does not fail the others
    with it. `on_retry` gets the stage's name and the error.
    """

    def __init__(self, max_retries: int, on_retry: Callable[[str, Interrupted], None]) -> None:
        self._max_retries = max_retries
        self._on_retry = on_retry
        self._final_retry_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __call__(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        attempt = call.resumable(send)
        deaths = 0  # since the last reply
        failures = 0
        while True:
            is_final = deaths == self._max_retries > 1
            versions = [(ref, ref.version) for ref in call.refs()]
            try:
                async with aclosing(attempt()) as replies:
                    async with self._alone(call.working_stage) if is_final else nullcontext():
                        first = await anext(replies)
                    deaths = 0
                    if isinstance(call, StoredCall):
                        _, payload = first
                        payload.rebuild = partial(self._rebuild, send, call)
                    yield first
                    async for reply in replies:
                        yield reply
                return
            except StopAsyncIteration:
                return  # The replica died after its last reply.
            except Interrupted as error:
                inputs_lost = isinstance(error, MediaLost)
                deaths += not inputs_lost
                failures += 1
                if deaths > self._max_retries or failures > _MAX_FAILURES_PER_RETRY * self._max_retries:
                    raise Abandoned(f"{error.message} Attempt {failures} was the last.", error.code) from error
                self._on_retry(call.working_stage, error)
            if inputs_lost:
                await asyncio.gather(*(ref.restore(version) for ref, version in versions))

    async def _rebuild(self, send: Send, call: StoredCall[Any, Any, Any]) -> Ref[Any]:
        _, payload = await only_reply(self(send, call))
        return payload

    @asynccontextmanager
    async def _alone(self, stage: str) -> AsyncIterator[None]:
        lock = self._final_retry_locks[stage]
        await lock.acquire()
        with ExitStack() as held:
            held.callback(lock.release)
            timer = asyncio.get_running_loop().call_later(_FINAL_RETRY_SECONDS, held.close)
            held.callback(timer.cancel)
            yield
