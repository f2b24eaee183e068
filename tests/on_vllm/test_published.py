"""SmolVLM2's published weights in float32: our graph on vLLM against vLLM's own server, which runs its own tower."""

import os

import pytest

from benchmarks.server import serving, stock_vllm
from tests.client import Client
from tests.pictures import shape
from tests.pipeline import BEST_DEVICE, EAGER
from tests.test_published import SOURCE, TOKENS
from tests.test_published import TALKS as ALL_TALKS

# At sizes that are not whole tiles, vLLM counts fewer tiles than the checkpoint's processor makes.
pytestmark = pytest.mark.slow

STRIP = shape("ellipse", "green", (1024, 340))
TALKS = [talk for talk in ALL_TALKS if talk[1] == "low"]
TALKS.append(([("user", [STRIP, "Describe this image in detail."])], "auto", {"size": {"longest_edge": 1024}}))
GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 2, "max_tokens": TOKENS}


@pytest.fixture(scope="module")
def stock_replies():
    options = ["--dtype", "float32", "--kv-cache-memory-bytes", str(2**29), "--skip-mm-profiling"]
    options += ["--gpu-memory-utilization", "0.3"] if BEST_DEVICE.is_gpu else ["--enforce-eager"]
    with stock_vllm(SOURCE, *options, env={**os.environ, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}) as server:
        return [
            Client(server).ask("stock", turns, extra_body={"mm_processor_kwargs": processing}, **GREEDY)
            for turns, _, processing in TALKS
        ]


@pytest.fixture(scope="module")
def ours(stock_replies):
    model = {"source": SOURCE, "dtype": "float32", "decoder": {"vllm": EAGER}}
    with serving({"models": {"ours": model}}) as server:
        yield Client(server)


@pytest.mark.parametrize("number", range(len(TALKS)))
def test_greedy_answers_equal_stock_vllms_up_to_a_near_tie(ours, stock_replies, number):
    turns, detail, _ = TALKS[number]
    reply, stock = ours.ask("ours", turns, detail, **GREEDY), stock_replies[number]
    assert reply.usage.prompt_tokens == stock.usage.prompt_tokens
    for mine, theirs in zip(reply.choices[0].logprobs.content, stock.choices[0].logprobs.content, strict=False):
        assert mine.logprob == pytest.approx(theirs.logprob, abs=0.01)
        if mine.bytes != theirs.bytes:
            best, second = theirs.top_logprobs
            assert (mine.bytes, second.logprob) == (second.bytes, pytest.approx(best.logprob, abs=0.01))
            print(f"A near tie: {best} and {second}")
            return
    assert reply.choices[0].message.content == stock.choices[0].message.content


def test_a_second_question_finds_the_image_in_vllms_prefix_cache(ours):
    ours.ask("ours", [("user", [STRIP, "What shape is it?"])], "auto", 1)
    usage = ours.ask("ours", [("user", [STRIP, "What colour is it?"])], "auto", 1).usage
    assert usage.prompt_tokens > usage.prompt_tokens_details.cached_tokens >= 128
    assert ours.stage("ours-decoder")["engine"] == "vllm"
