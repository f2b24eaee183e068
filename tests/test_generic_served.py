"""Gemma 4 on the generic family behind the HTTP API, against transformers in float32."""

import pytest

from benchmarks.server import serving
from tests import published_configs as published
from tests import tiny_generic
from tests.client import Client, at_once
from tests.generic_cases import TALKS

pytestmark = pytest.mark.slow

NUM_TOKENS = 80


def test_gemma4_through_http_alone_with_warm_caches_and_preempted(tmp_path):
    source = tiny_generic.write("gemma4", tmp_path, published.GEMMA4)
    expected = [tiny_generic.reference_answer(source, talk, NUM_TOKENS)[1] for talk in TALKS]
    model = {"source": str(source), "dtype": "float32", "decoder": {"kv_cache_tokens": 320}}
    with serving({"models": {"gemma": model}}) as server:
        served = Client(server)

        def ask(talk):
            """Equal log probabilities at every step mean equal tokens, also those that have no text."""
            reply = served.ask("gemma", talk, "high", NUM_TOKENS, temperature=0, logprobs=True)
            return [token.logprob for token in reply.choices[0].logprobs.content]

        answers = [*map(ask, TALKS), *at_once(ask, TALKS * 4)]
        stats = served.stage("gemma-decoder")
    assert answers == [pytest.approx(logprobs, abs=2e-3) for logprobs in expected * 5]
    assert stats["preemptions"]
    assert stats["cache_hits"]
