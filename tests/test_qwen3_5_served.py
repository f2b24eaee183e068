"""Qwen3.5 behind the HTTP API, against transformers in float32."""

import pytest

from benchmarks.server import serving
from tests.client import Client, at_once, eventually
from tests.test_mrope_served import BYTES
from tests.tiny_qwen3_5 import NAMES, TOKENS, Case

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: Case(name, tmp_path_factory.mktemp(name)) for name in NAMES[:2]}


@pytest.fixture(scope="module")
def served(cases):
    common = {"dtype": "float32", "engine": "native", "placement": "together", "decoder": {"kv_cache_tokens": 448}}
    with serving({"models": {name: common | {"source": str(case.source)} for name, case in cases.items()}}) as server:
        yield Client(server)


def as_bytes(case, tokens):
    return [[BYTES[letter] for letter in token] for token in case.tokenizer.convert_ids_to_tokens(tokens)]


@pytest.mark.parametrize("name", NAMES[:2])
def test_qwen3_5_through_http_alone_with_warm_caches_and_preempted(served, cases, name):
    case = cases[name]

    def ask(talk, count=TOKENS):
        reply = served.ask(name, talk, "high", count, logit_bias=case.barred, logprobs=True)
        return [token.bytes for token in reply.choices[0].logprobs.content]

    talks = list(case.talks.values())
    expected = [as_bytes(case, tokens) for tokens in case.tokens]
    assert [ask(talk) for talk in talks] == expected
    assert at_once(ask, talks * 2) == expected * 2
    long_answer = as_bytes(case, case.answer(case.talks["short"], 200)[1])
    assert at_once(lambda talk: ask(talk, 200), [case.talks["short"]] * 4) == [long_answer] * 4
    stats = served.stage(f"{name}-decoder")
    assert stats["preemptions"]
    assert stats["cache_hits"]
    assert stats["drafted"] > stats["accepted"]


def test_qwen3_5_answer_continues_after_its_replica_is_killed(served, cases):
    case = cases["qwen3_5"]
    talk = case.talks["image"]
    expected = as_bytes(case, case.answer(talk, 300)[1])
    processes = served.server.process.children(recursive=True)
    [replica] = [process for process in processes if "qwen3_5-decoder" in "".join(process.cmdline()[:1])]
    found = []
    killed_after = None
    for chunk in served.ask("qwen3_5", talk, "high", 300, logit_bias=case.barred, logprobs=True, stream=True):
        found += [token.bytes for choice in chunk.choices if choice.logprobs for token in choice.logprobs.content]
        if killed_after is None and found:
            replica.kill()
            killed_after = len(found)
    assert killed_after < 300
    assert found == expected
    # The new replica wrote only the rest.
    eventually(lambda: 0 < served.stage("qwen3_5-decoder")["generated"] < 300)
