"""An answer whose decoder dies goes on, on every engine, as if nothing had happened."""

import json
from contextlib import aclosing
from dataclasses import replace

import pytest

from deployments.api.choices import whole
from tests.contract.test_answers import THINKING, TOOLS
from tests.contract.test_decoding import HELLO, expected
from tests.pictures import noise
from tests.tools import ORDER
from triptych.errors import Interrupted
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.retry import Retry

TALK = [("user", [noise(1), "Describe it."])]


def dying(*after):
    """Wraps a model's stages. Its calls die after these numbers of chunks, of one token each."""

    def wrap(stages):
        decoder = stages["decoder"]
        generate, engine, deaths = decoder.generate, decoder.engine, list(after)

        async def by_the_token(*arguments):
            async with aclosing(engine.generate(*arguments)) as chunks:
                async for chunk in chunks:
                    for n, token in enumerate(chunk.token_ids, start=1):
                        finish = chunk.finish_reason if n == len(chunk.token_ids) else None
                        yield replace(chunk, token_ids=[token], scores=chunk.scores[n - 1 : n], finish_reason=finish)

        async def mortal(*arguments):
            left = deaths.pop(0) if deaths else -1
            async with aclosing(generate(*arguments)) as chunks:
                while left and (chunk := await anext(chunks, None)):
                    left -= 1
                    yield chunk
            if not left:
                raise Interrupted("It died.")

        decoder.generate = mortal
        decoder.engine = type("Engine", (), {"generate": staticmethod(by_the_token), "context": engine.context})
        return StageClient(LocalBackend(stages), Retry(2, lambda *_: None))

    return wrap


def outcome(chunks):
    answers = [
        whole([chunk for chunk in chunks if chunk.choice == n], True) for n in sorted({c.choice for c in chunks})
    ]
    for answer in answers:
        answer["logprobs"] = [each["bytes"] for each in answer["logprobs"]["content"]]
        for call in answer["message"].get("tool_calls") or ():
            del call["id"]
    return json.dumps(answers), chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens


async def test_greedy_tokens_equal_the_reference(model, source):
    assert await model.tokens(HELLO, wrap=dying(0, 1, 5, 9)) == expected(source, HELLO)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "repetition_penalty": 1.3},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"schema": ORDER, "thinking": False, "temperature": 1, "seed": 3},
        {"tools": TOOLS, "tool_choice": "required", **THINKING},
        {"temperature": 1, "seed": 5, "n": 2, "stop": ("no such", "zz")},
    ],
    ids=["n", "penalties", "schema", "tools", "sampled"],
)
async def test_nothing_is_lost_or_repeated(model, engine, options):
    if engine == "vllm" and "stop" in options:
        pytest.skip("vLLM goes on with other draws")
    before = await model.chunks(TALK, 40, logprobs=0, **options)
    last = before[-1].usage.completion_tokens
    assert last > 12
    for deaths in [(1, 2, 3, 4), (last - 1,), (last,)]:
        assert outcome(await model.chunks(TALK, 40, wrap=dying(*deaths), logprobs=0, **options)) == outcome(before)
