"""One request's tokens, on their way from an engine's thread to the caller's event loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from itertools import count

from triptych.errors import TriptychError
from triptych.runtime.devices.launch_priority import give_way
from triptych.types import TokenChunk

_MAX_MERGE_SECONDS = 0.25
# Serve passes a few thousand chunks a second at most, and on a CPU each one takes the cores from the model.
_GPU_CHUNKS_A_SECOND = 1000
_CPU_CHUNKS_A_SECOND = 10
# A new request costs Serve as much as this many chunks.
_CHUNKS_PER_REQUEST = 8


class ChunkPacer:
    """Decides how long to collect a stream's tokens into one chunk. The more requests arrive, the fewer chunks go."""

    def __init__(self, on_gpu: bool) -> None:
        self._max_rate = _GPU_CHUNKS_A_SECOND if on_gpu else _CPU_CHUNKS_A_SECOND
        self._request_cost = _CHUNKS_PER_REQUEST if on_gpu else 0
        # Each request counts as 1 when it arrives, and less by a factor of e for each second since.
        self._arrivals = 0.0
        self._counted_at = 0.0

    def note_request(self, now: float) -> None:
        self._arrivals = self._arrival_rate(now) + 1
        self._counted_at = now

    def merge_seconds(self, streams: int, now: float) -> float:
        rate = max(self._max_rate - self._request_cost * self._arrival_rate(now), 1)
        return min(streams / rate, _MAX_MERGE_SECONDS)

    def _arrival_rate(self, now: float) -> float:
        return self._arrivals * math.exp(self._counted_at - now)


class Stream:
    """A stream is created and read on the caller's event loop. The engine's thread writes to it."""

    def __init__(self, background: bool = False) -> None:
        # No one watches a batch's tokens arrive, and each chunk takes time from live requests on its way.
        self._min_merge = _MAX_MERGE_SECONDS if background else 0.0
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[TokenChunk | TriptychError] = asyncio.Queue()
        self.sent = 0
        self._sent_at = 0.0

    def is_due(self, merge: float) -> bool:
        """A first token goes out at once; others once `merge` seconds have passed since the last chunk."""
        return not self.sent or time.monotonic() - self._sent_at >= max(merge, self._min_merge)

    def put(self, item: TokenChunk | TriptychError) -> None:
        if isinstance(item, TokenChunk):
            self.sent += len(item.token_ids)
            self._sent_at = time.monotonic()
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    async def __aiter__(self) -> AsyncIterator[TokenChunk]:
        for index in count():
            item = await self._items.get()
            # The first chunk does not wait, because that would add to the time to the first token.
            if index:
                give_way()
            if isinstance(item, TriptychError):
                raise item
            yield item
            if item.finish_reason:
                return
