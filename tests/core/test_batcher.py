"""The batcher: what goes into a batch, in which order, and whom an error reaches."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from triptych.graph.batcher import Batcher


class Doubler:
    """It holds its first batch until `release`, so that a test can fill the queue behind it."""

    def __init__(self, max_items=3, **options):
        self.batches = []
        self.batcher = Batcher(self.compute, max_items, **options)
        self._started = threading.Event()
        self._released = threading.Event()

    def compute(self, items):
        self.batches.append(items)
        self._started.set()
        assert self._released.wait(60)
        if 13 in items:
            raise ValueError("unlucky")
        return [2 * item for item in items]

    async def submit(self, *items, background=False):
        tasks = [asyncio.ensure_future(self.batcher.submit(item, background)) for item in items]
        await asyncio.sleep(0)
        assert await asyncio.to_thread(self._started.wait, 60)
        return tasks

    async def release(self, tasks):
        self._released.set()
        return await asyncio.gather(*tasks, return_exceptions=True)


async def test_items_that_wait_share_batches_in_order():
    doubler = Doubler()
    tasks = await doubler.submit(0) + await doubler.submit(1, 2) + await doubler.submit(3, 4)
    assert doubler.batcher.stats()["queued"] == 5
    assert await doubler.release(tasks) == [0, 2, 4, 6, 8]
    assert doubler.batches == [[0], [1, 2, 3], [4]]
    assert doubler.batcher.stats().items() >= {"queued": 0, "items": 5, "batches": 3}.items()


async def test_live_items_overtake_background_ones():
    doubler = Doubler()
    tasks = await doubler.submit(0) + await doubler.submit(1, 2, background=True) + await doubler.submit(3)
    assert await doubler.release(tasks) == [0, 2, 4, 6]
    assert doubler.batches == [[0], [3], [1, 2]]


async def test_a_cancelled_item_is_dropped_and_spares_its_batch():
    doubler = Doubler()
    tasks = await doubler.submit(0, 1) + await doubler.submit(2, 3)
    tasks[0].cancel()
    tasks[2].cancel()
    assert (await doubler.release(tasks))[1::2] == [2, 6]
    assert doubler.batches == [[0, 1], [3]]


async def test_an_error_reaches_only_the_item_that_causes_it():
    doubler = Doubler()
    first, error, last = await doubler.release(await doubler.submit(1, 13, 2))
    assert (first, str(error), last) == (2, "unlucky", 4)


async def test_chosen_items_run_together_under_the_lock():
    held = []

    @contextmanager
    def lock():
        before = len(doubler.batches)
        yield
        held.extend(doubler.batches[before:])

    def same_parity(items):
        return [index for index, item in enumerate(items) if item % 2 == items[0] % 2]

    doubler = Doubler(2, choose=same_parity, lock=lock)
    assert await doubler.release(await doubler.submit(1, 2, 3, 4, 5)) == [2, 4, 6, 8, 10]
    assert held == [[1, 3], [2, 4], [5]]


@pytest.mark.parametrize(
    ("compute", "message"), [(lambda items: [], "gave 0 results"), (lambda items: next(iter(())), "StopIteration")]
)
async def test_a_faulty_function_fails_its_caller(compute, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        await Batcher(compute, 2).submit(1)
