"""Calls that are tried again, with stand-ins for stages that die."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import numpy as np
import pytest

from deployments.api.errors import error_response
from triptych.chat.calls import CachedEncode
from triptych.chat.media import DecodedMedia, encode_media
from triptych.engines.vllm.resume import generate_resumed
from triptych.errors import Abandoned, BadRequest, Interrupted, MediaLost, Unavailable
from triptych.graph.calls import Call, Ref, StoredCall, StreamCall
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import TaskContext
from triptych.graph.retry import Retry
from triptych.imagegen.flow import RunColocated
from triptych.imagegen.hunyuan.backend import Reason
from triptych.imagegen.types import GeneratedImage, ImageParams
from triptych.types import MediaSource, OutputFormat, Prompt, SamplingParams, TokenChunk

DIED = Interrupted("It died.", "stage_unavailable")


@dataclass(frozen=True)
class Run(Call):
    """It calls `work`, with the value of `given` if there is one."""

    stage = "decoder"
    work: Any
    given: Any = None

    async def run(self, _):
        return await self.work(*([await self.given.get()] if self.given else []))


@dataclass(frozen=True)
class Store(StoredCall):
    stage = "decoder"
    work: Any

    async def run(self, _):
        return None, await self.work()


def retrying(retries=2, **stages):
    return StageClient(LocalBackend({"decoder": None, **stages}), Retry(retries, lambda *_: None))


def failing(*errors):
    """It raises each in turn, and then gives its arguments."""

    async def call(*arguments):
        call.count += 1
        if call.count <= len(errors):
            raise errors[call.count - 1]
        return arguments

    call.count = 0
    return call


@pytest.mark.parametrize("retries", [0, 2])
async def test_a_poisonous_call_kills_a_bounded_number_of_replicas(retries):
    call = failing(*[DIED] * 9)
    with pytest.raises(Abandoned) as caught:
        await retrying(retries).call(Run(call))
    response = await error_response(None, caught.value)
    assert (call.count, response.status_code, response.headers["x-should-retry"]) == (retries + 1, 503, "false")


async def test_progress_between_deaths_is_bounded_too():
    class OneThenDeath(StreamCall):
        stage = "decoder"

        async def replies(self, _):
            yield "token"
            raise DIED

        def resumable(self, send):
            return lambda: send(self)

    seen = []
    with pytest.raises(Abandoned):
        async for item in retrying().stream(OneThenDeath()):
            seen.append(item)
    assert len(seen) == 7


@pytest.mark.parametrize("error", [BadRequest("No."), Unavailable("It did not load.")])
async def test_other_errors_are_not_tried_again(error):
    with pytest.raises(type(error)):
        await retrying().call(Run(failing(error)))


async def test_calls_that_share_every_replica_with_a_poisonous_one_survive():
    aboard, shared = [], retrying()

    async def call(name):
        aboard.append(name)
        await asyncio.sleep(0.01)
        dead = "poison" in aboard
        await asyncio.sleep(0.01)
        aboard.remove(name)
        if dead:
            raise DIED
        return name

    calls = [shared.call(Run(lambda name=name: call(name))) for name in ("a", "poison", "b")]
    a, poison, b = await asyncio.gather(*calls, return_exceptions=True)
    assert (a, type(poison), b) == ("a", Abandoned, "b")


async def test_embeddings_that_are_lost_with_a_node_are_made_again():
    made, forget = iter(["lost", "new"]), Mock()

    async def embed(*_):
        return Ref(next(made))

    client = retrying(cache=SimpleNamespace(embed=embed, forget=forget))
    media = DecodedMedia(None, CachedEncode("m", MediaSource("key", b"", "high")))
    embeddings = await encode_media(TaskContext(None, client, None), media)
    assert (await client.call(Run(failing(DIED, MediaLost("Gone."), DIED), embeddings)))[0] == "new"
    assert forget.call_count == 1


async def test_calls_that_share_a_lost_reference_rebuild_it_once():
    made, client = iter(["lost", "new", "once too often"]), retrying()

    async def make():
        await asyncio.sleep(0)
        return next(made)

    async def use(value):
        await asyncio.sleep(0)
        if value == "lost":
            raise MediaLost("Gone.")
        return value

    _, shared = await client.store(Store(make))
    assert await asyncio.gather(*(client.call(Run(use, shared)) for _ in range(8))) == ["new"] * 8


async def test_a_stream_that_starts_again_sends_nothing_twice():
    lengths = [2, 1, 4]

    class Count(StreamCall):
        stage = "decoder"

        async def replies(self, _):
            for number in range(lengths.pop(0)):
                yield number
            if lengths:
                raise DIED

    assert [number async for number in retrying().stream(Count())] == [0, 1, 2, 3]


async def test_images_start_again_from_their_seed_and_none_is_sent_twice():
    runs, fit = [], failing(DIED)

    async def planned():
        await fit()
        return f"plan {fit.count}"

    async def generate(condition, _):
        runs.append((condition.params.seed, await condition.sequence.get()))
        for count, (index, preview) in enumerate([(0, 0), (0, None), (1, 0), (1, None)], start=1):
            yield GeneratedImage(index, b"", condition.params, preview)
            if count == 2 * len(runs):
                raise MediaLost("Gone.")

    client = retrying(diffusion=SimpleNamespace(generate=generate))
    _, script = await client.store(Store(planned))
    call = RunColocated(Reason(ImageParams("", 7, n=2), script, []), None)
    pictures = [(p.index, p.preview_index) async for p in client.stream(call)]
    assert pictures == [(0, 0), (0, None), (1, 0), (1, None)]
    assert runs == [(7, "plan 2"), (7, "plan 3")]


async def test_on_vllm_a_rewritten_answer_that_differs_is_never_passed_on():
    asked = []

    async def generate(prompt, sampling):
        asked.append((prompt, sampling.max_tokens))
        yield TokenChunk([5, 9, 7], "length", 0)

    prompt = Prompt([1, 2], positions=np.array([[0, 4], [0, 1]]))
    sampling = SamplingParams(5, presence_penalty=1, resume_tokens=(5, 6))
    assert [chunk.token_ids async for chunk in generate_resumed(generate, prompt, sampling)] == [[5, 9, 7]]
    longer, room = asked[1]
    assert (longer.token_ids, longer.positions.tolist(), room) == ([1, 2, 5, 6], [[0, 4, 5, 6], [0, 1, 5, 6]], 3)
    with pytest.raises(Unavailable, match="mid-answer"):
        await anext(generate_resumed(generate, Prompt([1], form=OutputFormat("a grammar")), sampling))
