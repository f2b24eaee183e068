"""Gathers the items of concurrent calls into batches, for a stage that computes one batch at a time."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

from triptych.timing import Stopwatch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """`compute` runs in one thread, and returns a result for each item. A batch is whatever waits when the last ends.

    If a batch fails, its items run again one at a time, so that an error goes only to the item that causes it.

    `choose` gets the waiting items, oldest first, and returns the indices of some that suit one batch. `lock` is held
    around each batch.
    """

    def __init__(
        self,
        compute: Callable[[list[Item]], Sequence[Result]],
        max_items: int,
        choose: Callable[[list[Item]], Sequence[int]] = lambda items: range(len(items)),
        lock: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._compute = compute
        self._max_items = max_items
        self._choose = choose
        self._lock = lock
        # The items by their futures, in order of arrival.
        self._live: dict[asyncio.Future[Result], Item] = {}
        self._background: dict[asyncio.Future[Result], Item] = {}
        self._thread = ThreadPoolExecutor(1, "batch")
        self._worker: asyncio.Task[None] | None = None
        self._busy = Stopwatch()
        self._queued = 0
        self._items = 0
        self._batches = 0

    async def submit(self, item: Item, background: bool = False) -> Result:
        """Cancelling drops the item, unless its batch has begun. A `background` item runs when no other waits."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        waiting = self._background if background else self._live
        waiting[result] = item
        if not self._worker or self._worker.done():
            # The worker serves every caller, so it must not carry this one's request id.
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())
        self._queued += 1
        try:
            return await result
        finally:
            self._queued -= 1
            waiting.pop(result, None)

    def stats(self) -> dict[str, int]:
        counts = {"queued": self._queued, "items": self._items, "batches": self._batches}
        return counts | self._busy.stats(self._queued, self._items)

    async def _work(self) -> None:
        while waiting := self._live or self._background:
            results = list(waiting)
            chosen = [results[index] for index in self._choose(list(waiting.values()))[: self._max_items]]
            await self._run([(waiting.pop(result), result) for result in chosen])

    async def _run(self, batch: list[tuple[Item, "asyncio.Future[Result]"]]) -> None:
        batch = [(item, result) for item, result in batch if not result.done()]
        if not batch:
            return
        items = [item for item, _ in batch]
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._timed, items)
        except Exception as error:
            waiting = [(item, result) for item, result in batch if not result.done()]
            for item, result in waiting:
                if len(batch) == 1:
                    result.set_exception(error)
                else:
                    await self._run([(item, result)])
            return
        self._items += len(batch)
        self._batches += 1
        for (_, result), output in zip(batch, outputs, strict=True):
            if not result.done():
                result.set_result(output)

    def _timed(self, items: list[Item]) -> list[Result]:
        with self._lock(), self._busy.running():
            try:
                outputs = list(self._compute(items))
            except StopIteration as error:
                # A future cannot hold this error, and its caller would wait for ever.
                raise RuntimeError("the batch raised StopIteration") from error
        if len(outputs) != len(items):
            raise ValueError(f"a batch of {len(items)} items gave {len(outputs)} results")
        return outputs
