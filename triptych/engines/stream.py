"""One request's tokens, on their way from an engine's thread to the caller's event loop."""

import asyncio
import time
from collections.abc import AsyncIterator

from triptych.errors import TriptychError
from triptych.types import TokenChunk

_MAX_MERGE_SECONDS = 0.25


def merge_seconds(streams: int, on_gpu: bool) -> float:
    """Returns how long to collect a stream's tokens into one chunk.

    Serve passes a few thousand chunks a second at most, and on a CPU each one takes the cores from the model.
    """
    return min(streams / (1000 if on_gpu else 10), _MAX_MERGE_SECONDS)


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
        while True:
            item = await self._items.get()
            if isinstance(item, TriptychError):
                raise item
            yield item
            if item.finish_reason:
                return
