"""A least-recently-used store, bounded in bytes, whose concurrent misses share one computation."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from triptych.types import MediaInfo


@dataclass(frozen=True)
class CacheEntry:
    """A medium's pieces or embeddings. `payload` is opaque here: in a graph it is an object reference."""

    media_info: MediaInfo
    payload: Any
    size: int


@dataclass
class _Flight:
    task: asyncio.Task[CacheEntry]
    waiters: int = 0


class LruCache:
    def __init__(self, budget: int, keeps_newest: bool = False, context: Callable[[], Context] = Context) -> None:
        """With `keeps_newest`, an entry that is over the whole budget stays until the next one comes.

        Shared work runs in a new `context`, or Serve would cancel its calls together with the request that began it.
        """
        self._budget, self._least, self._context, self.size = budget, int(keeps_newest), context, 0
        self._entries: OrderedDict[str, CacheEntry] = OrderedDict()
        self._flights: dict[str, _Flight] = {}

    def __contains__(self, key: str) -> bool:
        """Whether `get` would start no new work."""
        return key in self._entries or key in self._flights

    def peek(self, key: str) -> CacheEntry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def discard(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size

    async def get(self, key: str, compute: Callable[[], Coroutine[Any, Any, CacheEntry]]) -> CacheEntry:
        """The work goes on as long as anyone waits for it. A failure reaches every waiter, and is not kept."""
        if entry := self.peek(key):
            return entry
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(self._fill(key, compute), context=self._context()))
        flight = self._flights[key]
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if (flight.task.done() or not flight.waiters) and self._flights.get(key) is flight:
                del self._flights[key]
                flight.task.cancel()

    async def _fill(self, key: str, compute: Callable[[], Coroutine[Any, Any, CacheEntry]]) -> CacheEntry:
        entry = await compute()
        if entry.size <= self._budget or self._least:
            self.discard(key)
            self._entries[key] = entry
            self.size += entry.size
            while self.size > self._budget and len(self._entries) > self._least:
                self.discard(next(iter(self._entries)))
        return entry
