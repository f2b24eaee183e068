"""A quantity that tasks hold shares of, first come, first served."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Budget:
    def __init__(self, size: int) -> None:
        self._size, self._held = size, 0
        self._line, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def hold(self, share: int) -> AsyncIterator[None]:
        """A share above the whole budget waits until it is alone."""
        if share:
            async with self._line:
                while self._held and self._held + share > self._size:
                    self._freed.clear()
                    await self._freed.wait()
                self._held += share
        try:
            yield
        finally:
            self._held -= share
            self._freed.set()
