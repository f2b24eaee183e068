"""Middleware that makes the Batch API's work give way to live requests.

Neither an encoder's batch nor a decoder's step can be interrupted. But the ingress sees a live request before it
reaches them, and holds batch work back, so that what is running there has time to end.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, nullcontext
from typing import Any

from triptych.graph.calls import StageCall
from triptych.graph.client import Replies, Send

# A call that takes longer, such as for a long video, stops holding batch work back.
_LONGEST_CALL_SECONDS = 1.0
# A request's next call follows its last within this time, and batch work must not slip in between them.
_BETWEEN_CALLS_SECONDS = 0.005


class InteractiveGate:
    """For live requests. `is_open` is set while fewer than `replicas` calls are on the way to a first token."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._calls: set[object] = set()
        self.is_open = asyncio.Event()
        self.is_open.set()

    def __call__(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        return self._closed_until_first_reply(send(call)) if call.precedes_first_token else send(call)

    async def _closed_until_first_reply(self, replies: Replies) -> Replies:
        async with aclosing(replies):
            with self._counted():
                first = await anext(replies)
            yield first
            async for reply in replies:
                yield reply

    @contextmanager
    def _counted(self) -> Iterator[None]:
        call = object()
        self._calls.add(call)
        if len(self._calls) >= self._replicas:
            self.is_open.clear()
        loop = asyncio.get_running_loop()
        overdue = loop.call_later(_LONGEST_CALL_SECONDS, self._forget, call)
        try:
            yield
        finally:
            overdue.cancel()
            loop.call_later(_BETWEEN_CALLS_SECONDS, self._forget, call)

    def _forget(self, call: object) -> None:
        self._calls.discard(call)
        if len(self._calls) < self._replicas:
            self.is_open.set()


class BatchThrottle:
    """For batches. A call that `gives_way` starts only while the gate is open.

    `max_calls` bounds those calls by stage, which keeps places free for live requests in a decoder's batch.
    """

    def __init__(self, gate: InteractiveGate, max_calls: Mapping[str, int]) -> None:
        self._gate = gate
        self._slots = {stage: asyncio.Semaphore(count) for stage, count in max_calls.items()}

    def __call__(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        return self._throttled(send, call) if call.gives_way else send(call)

    async def _throttled(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        async with self._slots.get(call.stage) or nullcontext():
            await self._gate.is_open.wait()
            async with aclosing(send(call.in_background())) as replies:
                async for reply in replies:
                    yield reply
