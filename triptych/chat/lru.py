"""An LRU cache that is bounded in bytes. Concurrent misses of one key share one computation."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from triptych.types import MediaInfo


@dataclass(frozen=True)
class CacheEntry:
    """The pixels or the embeddings of an image or clip. `payload` is opaque here: in a graph it is a `Ref`."""

    media_info: MediaInfo
    payload: Any
    size: int


@dataclass
class _Computation:
    task: asyncio.Task[CacheEntry]
    waiters: int = 0


class LruCache:
    def __init__(self, budget: int, keeps_newest: bool = False, context: Callable[[], Context] = Context) -> None:
        """With `keeps_newest`, an entry that is over the whole budget stays until the next one comes.

        Shared work runs in a new `context`, or Serve would cancel its calls together with the request that began it.
        """
        self._budget = budget
        self._min_entries = 1 if keeps_newest else 0
        self._context = context
        self.size = 0
        self._entries: OrderedDict[str, CacheEntry] = OrderedDict()
        self._in_flight: dict[str, _Computation] = {}

    def __contains__(self, key: str) -> bool:
        """Whether `get` would start no new work."""
        return key in self._entries or key in self._in_flight

    def peek(self, key: str) -> CacheEntry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def discard(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size

    async def get(self, key: str, compute: Callable[[], Coroutine[Any, Any, CacheEntry]]) -> CacheEntry:
        """The computation runs as long as anyone waits for it. A failure reaches every waiter, and is not kept."""
        if entry := self.peek(key):
            return entry
        if key not in self._in_flight:
            self._in_flight[key] = _Computation(asyncio.create_task(self._fill(key, compute), context=self._context()))
        computation = self._in_flight[key]
        computation.waiters += 1
        try:
            return await asyncio.shield(computation.task)
        finally:
            computation.waiters -= 1
            if (computation.task.done() or not computation.waiters) and self._in_flight.get(key) is computation:
                del self._in_flight[key]
                computation.task.cancel()

    async def _fill(self, key: str, compute: Callable[[], Coroutine[Any, Any, CacheEntry]]) -> CacheEntry:
        entry = await compute()
        if entry.size <= self._budget or self._min_entries:
            self.discard(key)
            self._entries[key] = entry
            self.size += entry.size
            while self.size > self._budget and len(self._entries) > self._min_entries:
                self.discard(next(iter(self._entries)))
        return entry
