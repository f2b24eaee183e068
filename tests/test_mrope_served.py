"""Every M-RoPE family behind the HTTP API, against its outside reference."""

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.server import serving
from tests.client import Client, at_once
from tests.mrope_cases import TOKENS, WITH_MOE

pytestmark = pytest.mark.slow

BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}


@pytest.fixture(scope="module")
def served(mrope):
    common = {"dtype": "float32", "engine": "native", "decoder": {"kv_cache_tokens": 8192}}
    models = {name: common | {"source": str(mrope(name).source), "placement": "together"} for name in WITH_MOE}
    models["keye"] |= {"placement": "split"}
    with serving({"models": models}) as server:
        yield Client(server)


@pytest.mark.parametrize("name", WITH_MOE)
def test_mrope_greedy_tokens_through_http_equal_the_reference(served, mrope, name):
    case = mrope(name)

    def ask(talk):
        reply = served.ask(name, talk, "high", TOKENS, logit_bias=case.barred, logprobs=True)
        return reply.usage.prompt_tokens, [token.bytes for token in reply.choices[0].logprobs.content]

    expected = [
        (len(prompt), [[BYTES[letter] for letter in token] for token in case.tokenizer.convert_ids_to_tokens(tokens)])
        for prompt, tokens in case.answers.values()
    ]
    assert at_once(ask, list(case.talks.values())) == expected
