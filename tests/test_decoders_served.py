"""Qwen3.5, mixtures of experts and FP8 checkpoints behind the HTTP API, against transformers in float32."""

import pytest
import transformers as hf

from benchmarks.server import serving
from tests import tiny, tiny_fp8, tiny_mrope, tiny_qwen3_5
from tests.client import Client, at_once, eventually
from tests.mrope_cases import MEDIA
from tests.test_mrope_served import BYTES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

QWEN3_5 = ["qwen3_5", "qwen3_5_moe"]
FP8 = {"qwen3_fp8": ("qwen3", "block"), "llama_fp8": ("llama", "modelopt")}
NAMES = [*QWEN3_5, "qwen3_moe", *tiny_mrope.MOE_NAMES, *FP8]
TOKENS = 20
# Four long answers do not fit this cache together.
CACHE_TOKENS = 448
LONG_ANSWER = 200


class Case:
    """transformers reads `reference`, which for an FP8 checkpoint has the dequantised weights."""

    def __init__(self, source, reference=None):
        self.source = source
        self.reference = reference or source
        self.takes_media = hasattr(hf.AutoConfig.from_pretrained(self.reference), "vision_config")
        self.tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(source)
        self.barred = dict.fromkeys(tiny_mrope.control(self.tokenizer), -100)
        self.talks = {"short": [("user", ["hi"])], "long": [("user", [" ".join(map(str, range(70)))])]}
        if self.takes_media:
            self.talks |= {kind: [("user", ["what", part, "is this"])] for kind, part in MEDIA.items()}

    def answer(self, talk, count):
        """The bytes of each of transformers' greedy tokens."""
        if self.takes_media:
            _, tokens = tiny_mrope.reference_tokens(self.reference, talk, count)
        else:
            inputs = tiny.reference_inputs(self.reference, talk)
            tokens = tiny.reference_tokens(self.reference, inputs, count, suppress_tokens=list(self.barred))
        return [[BYTES[letter] for letter in token] for token in self.tokenizer.convert_ids_to_tokens(tokens)]


@pytest.fixture(scope="module")
def cases(tmp_path_factory, checkpoints, mrope):
    cases = {name: Case(tiny_qwen3_5.write(name, tmp_path_factory.mktemp(name))) for name in QWEN3_5}
    cases["qwen3_moe"] = Case(checkpoints["qwen3_moe"])
    cases |= {name: Case(mrope(name).source) for name in tiny_mrope.MOE_NAMES}
    for name, (base, form) in FP8.items():
        cases[name] = Case(*tiny_fp8.write(checkpoints[base], tmp_path_factory.mktemp(name), form))
    return cases


@pytest.fixture(scope="module")
def served(cases):
    common = {"dtype": "float32", "engine": "native", "placement": "together"}
    common |= {"decoder": {"kv_cache_tokens": CACHE_TOKENS}}
    with serving({"models": {name: common | {"source": str(case.source)} for name, case in cases.items()}}) as server:
        yield Client(server)


@pytest.mark.parametrize("name", NAMES)
def test_tokens_through_http_alone_with_warm_caches_and_preempted(served, cases, name):
    case = cases[name]

    def ask(talk, count=TOKENS):
        reply = served.ask(name, talk, "high", count, logit_bias=case.barred, logprobs=True)
        return [token.bytes for token in reply.choices[0].logprobs.content]

    talks = list(case.talks.values())
    expected = [case.answer(talk, TOKENS) for talk in talks]
    assert [ask(talk) for talk in talks] == expected
    assert at_once(ask, talks * 2) == expected * 2
    long_answer = case.answer(case.talks["short"], LONG_ANSWER)
    assert at_once(lambda talk: ask(talk, LONG_ANSWER), [case.talks["short"]] * 4) == [long_answer] * 4
    stats = served.stage(f"{name}-decoder")
    assert stats["preemptions"]
    assert stats["cache_hits"]
    assert (stats["drafted"] > stats["accepted"]) == (name in QWEN3_5)


def test_qwen3_5_answer_continues_after_its_replica_is_killed(served, cases):
    case = cases["qwen3_5"]
    talk = case.talks["image"]
    expected = case.answer(talk, 300)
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
