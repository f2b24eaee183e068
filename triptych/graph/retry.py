"""Trying a call again after its replica has died, without letting a call that kills replicas go through them all."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from typing import TypeVar

from triptych.errors import Abandoned, Interrupted, MediaLost

T = TypeVar("T")

# However much progress a call makes, it gets at most this many times its retries.
_IN_ALL = 3
# A last attempt that has done no harm for this long lets the next begin.
_TURN_SECONDS = 30


class Attempts:
    """A call is given up after `retries` deaths in a row with no progress between them.

    All the calls on a replica die with the one that killed it, so last attempts take turns until they show progress.
    """

    def __init__(self, retries: int, note: Callable[[str, Interrupted], None]) -> None:
        self._retries, self._note = retries, note
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call(self, stage: str, work: Callable[[], Awaitable[T]], restore: Callable[[], Awaitable[None]]) -> T:
        async def once() -> AsyncGenerator[list[T], None]:
            yield [await work()]

        ((result,),) = [item async for item in self.stream(stage, once, restore)]
        return result

    async def stream(
        self, stage: str, work: Callable[[], AsyncGenerator[T, None]], restore: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[T, None]:
        """Each time, `work` must go on after the items that it has yielded. `restore` makes its inputs again."""
        deaths = failures = 0
        while True:
            try:
                async with aclosing(work()) as items:
                    async with self._turn(stage) if deaths == self._retries > 1 else nullcontext():
                        first = await anext(items, None)
                    deaths = 0
                    if first is not None:
                        yield first
                    async for item in items:
                        yield item
                return
            except Interrupted as error:
                deaths, failures = deaths + (not isinstance(error, MediaLost)), failures + 1
                if deaths > self._retries or failures > _IN_ALL * self._retries:
                    raise Abandoned(f"{error.message} Attempt {failures} was the last.", error.code) from error
                self._note(stage, error)
                if not isinstance(error, MediaLost):
                    continue
            await restore()

    @asynccontextmanager
    async def _turn(self, stage: str) -> AsyncIterator[None]:
        await self._turns[stage].acquire()
        with ExitStack() as turn:
            turn.callback(self._turns[stage].release)
            turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)
            yield
