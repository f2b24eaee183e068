"""How a batch's work gives way to live requests before it reaches the stages."""

import asyncio

import pytest

from triptych.chat.calls import CachedEncode, Generate
from triptych.engines.stream import Stream
from triptych.graph import priority
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.priority import BatchThrottle, InteractiveGate
from triptych.types import ChatOptions, TokenChunk


class Stages:
    """The cache and the decoder in one. A live request's first token waits for `answer`."""

    def __init__(self):
        self.reached, self.answer = [], asyncio.Event()

    async def embed(self, model, source):
        self.reached.append(source)

    async def generate(self, prompt, embeddings, options):
        self.reached.append(prompt)
        if not options.background:
            await self.answer.wait()
        yield "first"
        yield "second"


async def beside_a_live_request(replicas=1):
    stages, gate = Stages(), InteractiveGate(replicas)
    backend = LocalBackend({"cache": stages, "decoder": stages})
    chunks = StageClient(backend, gate).stream(Generate("live", [], ChatOptions()))
    first = asyncio.ensure_future(anext(chunks))
    batch = StageClient(backend, BatchThrottle(gate, {"decoder": 2}))
    work = asyncio.gather(
        batch.call(CachedEncode("m", "image")), anext(batch.stream(Generate("prompt", [], ChatOptions())))
    )
    await asyncio.sleep(0.02)
    return stages, first, work, chunks


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_batch_starts_nothing_until_a_live_request_has_its_first_token_or_leaves(monkeypatch, leaves):
    monkeypatch.setattr(priority, "_LONGEST_CALL_SECONDS", 60)
    stages, first, work, chunks = await beside_a_live_request()
    assert stages.reached == ["live"]
    first.cancel() if leaves else stages.answer.set()
    await asyncio.wait_for(work, 5)
    assert stages.reached == ["live", "image", "prompt"]
    assert leaves or [await first, *[chunk async for chunk in chunks]] == ["first", "second"]


@pytest.mark.parametrize(("replicas", "longest"), [(1, 0.01), (2, 60)])
async def test_a_batch_goes_on_beside_a_slow_call_or_with_a_replica_to_spare(monkeypatch, replicas, longest):
    monkeypatch.setattr(priority, "_LONGEST_CALL_SECONDS", longest)
    _, first, work, _ = await beside_a_live_request(replicas)
    await asyncio.wait_for(work, 5)
    assert first.cancel()


@pytest.mark.parametrize("background", [False, True])
async def test_a_batchs_tokens_travel_in_few_chunks(background):
    stream = Stream(background)
    assert stream.is_due(0)
    stream.put(TokenChunk([1], None, 0, []))
    assert stream.is_due(0) != background
