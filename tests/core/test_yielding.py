"""How a batch's work gives way to live requests before it reaches the stages."""

import asyncio
from types import SimpleNamespace

import pytest

from triptych.engines.stream import Stream
from triptych.graph import priority as yielding
from triptych.graph.priority import Leading, Yielding
from triptych.types import ChatOptions, TokenChunk


class Stages:
    """A live request's first token waits for `answer`."""

    def __init__(self):
        self.reached, self.answer = [], asyncio.Event()

    async def describe(self, blob):
        return SimpleNamespace(tokens=1), None

    async def embed(self, blob):
        self.reached.append(blob)

    async def generate(self, prompt, embeddings, options):
        self.reached.append(prompt)
        if not options.background:
            await self.answer.wait()
        yield "first"
        yield "second"


async def beside_a_live_request(replicas=1):
    stages = Stages()
    live = Leading(stages, replicas)
    batch, chunks = Yielding(stages, live.clear, 2, 2), live.generate("live", [], ChatOptions())
    first = asyncio.ensure_future(anext(chunks))
    work = asyncio.gather(batch.describe("image"), anext(batch.generate("prompt", [], ChatOptions())))
    await asyncio.sleep(0.02)
    return stages, first, work, chunks


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_batch_starts_nothing_until_a_live_request_has_its_first_token_or_leaves(monkeypatch, leaves):
    monkeypatch.setattr(yielding, "_LONGEST_CALL_SECONDS", 60)
    stages, first, work, chunks = await beside_a_live_request()
    assert stages.reached == ["live"]
    first.cancel() if leaves else stages.answer.set()
    await asyncio.wait_for(work, 5)
    assert stages.reached == ["live", "image", "prompt"]
    assert leaves or [await first, *[chunk async for chunk in chunks]] == ["first", "second"]


@pytest.mark.parametrize(("replicas", "longest"), [(1, 0.01), (2, 60)])
async def test_a_batch_goes_on_beside_a_slow_call_or_with_a_replica_to_spare(monkeypatch, replicas, longest):
    monkeypatch.setattr(yielding, "_LONGEST_CALL_SECONDS", longest)
    _, first, work, _ = await beside_a_live_request(replicas)
    await asyncio.wait_for(work, 5)
    assert first.cancel()


@pytest.mark.parametrize("background", [False, True])
async def test_a_batchs_tokens_travel_in_few_chunks(background):
    stream = Stream(background)
    assert stream.is_due(0)
    stream.put(TokenChunk([1], None, 0, []))
    assert stream.is_due(0) != background
