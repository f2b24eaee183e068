"""Calls that are tried again, with stand-ins for stages that die."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.api.errors import error_response
from triptych.engines.vllm.resume import going_on
from triptych.errors import Abandoned, BadRequest, Interrupted, MediaLost, Unavailable
from triptych.graph.recovering import Recovering, RecoveringDrawer
from triptych.graph.retry import Attempts
from triptych.imagegen.types import GeneratedImage, ImageParams
from triptych.types import MediaSource, OutputFormat, PageOptions, Prompt, SamplingParams, TokenChunk

DIED = Interrupted("It died.", "stage_unavailable")


def attempts(retries=2):
    return Attempts(retries, lambda *_: None)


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
        await attempts(retries).call("encoder", call, failing())
    response = await error_response(None, caught.value)
    assert (call.count, response.status_code, response.headers["x-should-retry"]) == (retries + 1, 503, "false")


async def test_progress_between_deaths_is_bounded_too():
    async def one_then_death():
        yield "token"
        raise DIED

    seen = []
    with pytest.raises(Abandoned):
        async for item in attempts().stream("decoder", one_then_death, failing()):
            seen.append(item)
    assert len(seen) == 7


@pytest.mark.parametrize("error", [BadRequest("No."), Unavailable("It did not load.")])
async def test_other_errors_are_not_tried_again(error):
    with pytest.raises(type(error)):
        await attempts().call("media", failing(error), failing())


async def test_calls_that_share_every_replica_with_a_poisonous_one_survive():
    aboard, shared = [], attempts()

    async def call(name):
        aboard.append(name)
        await asyncio.sleep(0.01)
        dead = "poison" in aboard
        await asyncio.sleep(0.01)
        aboard.remove(name)
        if dead:
            raise DIED
        return name

    calls = [shared.call("decoder", lambda name=name: call(name), failing()) for name in ("a", "poison", "b")]
    a, poison, b = await asyncio.gather(*calls, return_exceptions=True)
    assert (a, type(poison), b) == ("a", Abandoned, "b")


async def test_embeddings_that_are_lost_with_a_node_are_made_again():
    made, forget = iter(["lost", "new"]), failing()

    async def embed(_):
        return next(made)

    inner = SimpleNamespace(share=None, embed=embed, forget=forget, read=failing(DIED, MediaLost("Gone."), DIED))
    stages = Recovering(inner, attempts())
    embeddings = await stages.embed(MediaSource("key", b"", "high"))
    assert (await stages.read("page", embeddings, PageOptions()))[1] == "new"
    assert forget.count == 1


async def test_images_start_again_from_their_seed_and_none_is_sent_twice():
    runs, fit = [], failing(DIED)

    async def planned(params, *_):
        await fit()
        return params, f"plan {fit.count}"

    async def draw(params, given, _):
        runs.append((params.seed, given))
        for count, (index, preview) in enumerate([(0, 0), (0, None), (1, 0), (1, None)], start=1):
            yield GeneratedImage(index, b"", params, preview)
            if count == 2 * len(runs):
                raise MediaLost("Gone.")

    drawer = RecoveringDrawer(SimpleNamespace(fit=planned, draw=draw), attempts())
    pictures = [
        (p.index, p.preview) async for p in drawer.draw(*await drawer.fit(ImageParams("", 7, n=2), [], None), [])
    ]
    assert pictures == [(0, 0), (0, None), (1, 0), (1, None)]
    assert runs == [(7, "plan 2"), (7, "plan 3")]


async def test_on_vllm_a_rewritten_answer_that_differs_is_never_passed_on():
    asked = []

    async def generate(prompt, sampling):
        asked.append((prompt, sampling.max_tokens))
        yield TokenChunk([5, 9, 7], "length", 0)

    prompt = Prompt([1, 2], positions=np.array([[0, 4], [0, 1]]))
    sampling = SamplingParams(5, presence_penalty=1, resume_tokens=(5, 6))
    assert [chunk.token_ids async for chunk in going_on(generate, prompt, sampling)] == [[5, 9, 7]]
    longer, room = asked[1]
    assert (longer.token_ids, longer.positions.tolist(), room) == ([1, 2, 5, 6], [[0, 4, 5, 6], [0, 1, 5, 6]], 3)
    with pytest.raises(Unavailable, match="mid-answer"):
        await anext(going_on(generate, Prompt([1], form=OutputFormat("a grammar")), sampling))
