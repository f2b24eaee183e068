"""Threads that give way to one that launches kernels, and the prompts that an event loop builds itself."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from tests import tiny
from triptych.chat.prompts import is_quick_to_build
from triptych.engines.stream import Stream
from triptych.runtime.devices import launch_priority
from triptych.runtime.devices.launch_priority import give_way, launching
from triptych.types import ChatOptions, MediaInfo, Message, TokenChunk

PATIENCE = 30


@pytest.fixture
def other_thread(monkeypatch):
    """Launches have no deadline within the test."""
    monkeypatch.setattr(launch_priority, "MAX_LAUNCH_SECONDS", 2 * PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_waits_until_the_launch_ends(other_thread, fails):
    with suppress(MemoryError), launching():
        waiting = other_thread.submit(give_way)
        assert wait([waiting], timeout=0.05).not_done
        if fails:
            raise MemoryError
    assert wait([waiting], timeout=PATIENCE).done


def test_a_thread_does_not_wait_for_its_own_launch(other_thread):
    def nested():
        with launching():
            give_way()

    assert wait([other_thread.submit(nested)], timeout=PATIENCE).done


def test_a_streams_first_chunk_goes_out_during_a_launch_and_its_second_after_it(other_thread):
    received = SimpleQueue()

    async def read():
        stream = Stream()
        stream.put(TokenChunk([1], None, 0, []))
        stream.put(TokenChunk([2], "stop", 0, []))
        async for chunk in stream:
            received.put(chunk.token_ids)

    with launching():
        reading = other_thread.submit(asyncio.run, read())
        assert received.get(timeout=PATIENCE) == [1]
        assert wait([reading], timeout=0.05).not_done
    assert received.get(timeout=PATIENCE) == [2]


def test_no_one_waits_for_a_cpus_work(other_thread):
    with tiny.CPU.launching():
        assert wait([other_thread.submit(give_way)], timeout=PATIENCE).done


def test_a_launch_that_never_ends_holds_no_one_up():
    with ThreadPoolExecutor(1) as pool, launching():
        assert wait([pool.submit(give_way)], timeout=PATIENCE).done


def test_launches_back_to_back_leave_a_thread_half_of_its_time(monkeypatch):
    """On a simulated clock, each launch takes 10 ms more, and each job 1 ms."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)

    def pass_time(seconds):
        clock.now += seconds

    launch = SimpleNamespace(thread=None, deadline=1e9, ended=SimpleNamespace(wait=lambda _: pass_time(0.01)))
    monkeypatch.setattr(launch_priority, "time", clock)
    monkeypatch.setattr(launch_priority, "_launches", [launch])
    monkeypatch.setattr(launch_priority, "_waiter", launch_priority._Waiter())
    for _ in range(10_000):
        give_way()
        pass_time(0.001)
    assert clock.now - 100 == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(
    ("messages", "options", "is_quick"),
    [
        ([Message("system", ("Be brief.",)), Message("user", (MediaInfo("k", (1, 1), 768), "Describe it."))], {}, True),
        ([Message("user", ("a" * 5000,))], {}, False),
        ([Message("user", (MediaInfo("k", (1, 1), 5000),))], {}, False),
        ([Message("user", ())] * 100, {}, False),
        ([Message("user", ("",) * 100)], {}, False),
        ([Message("assistant", (), {"reasoning_content": "a" * 5000})], {}, False),
        ([Message("user", ("a",))], {"schema": {}}, False),
    ],
)
def test_only_small_prompts_without_a_grammar_are_built_on_the_event_loop(messages, options, is_quick):
    assert is_quick_to_build(messages, ChatOptions(**options)) == is_quick
