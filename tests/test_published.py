"""SmolVLM2's published weights in float32, under `serve run`. Few tiles and tokens, for CPUs with only AVX2."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from benchmarks.server import serving
from tests import tiny
from tests.client import Client, at_once, eventually, messages, summary
from tests.clips import Clip
from tests.pictures import shape

SOURCE = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SERVE_RUN = (sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "--address", "local")
CIRCLE, SQUARE, STRIP = shape("ellipse", "red"), shape("rectangle", "blue"), shape("ellipse", "green", (600, 200))
LOW = {"do_image_splitting": False}
# (turns, our detail, the same for transformers)
TALKS = [
    ([("user", [CIRCLE, "Describe this image in detail."])], "low", LOW),
    ([("user", ["First:", SQUARE, "Second:", CIRCLE, "Describe both in detail."])], "low", LOW),
    ([("user", [STRIP, "Describe this image in detail."])], "auto", {"size": {"longest_edge": 600}}),
    ([("user", [SQUARE, "Hello"]), ("assistant", ["Hello."]), ("user", ["Describe it in detail."])], "low", LOW),
    ([("user", ["Write a poem about the 12 months of 2024."])], "low", {}),
]
TOKENS = 24


@pytest.fixture(scope="module")
def published():
    model = {"source": SOURCE, "dtype": "float32", "engine": "native", "decoder": {"kv_cache_tokens": 320}}
    with serving({"models": {"split": model, "together": model | {"placement": "together"}}}, SERVE_RUN) as server:
        yield Client(server)


@pytest.fixture(scope="module")
def expected():
    return [tiny.reference_answer(SOURCE, turns, TOKENS, **options) for turns, _, options in TALKS]


@pytest.mark.parametrize("model", ["split", "together"])
def test_greedy_answers_equal_transformers(published, expected, model):
    def ask(talk):
        return summary(published.ask(model, talk[0], talk[1], TOKENS, temperature=0))

    assert "red" in expected[0][0].lower()
    assert [ask(talk) for talk in TALKS] == expected
    encoded = published.stage("split-encoder" if model == "split" else "together-decoder")["encoded"]
    assert at_once(ask, TALKS) == expected
    # These fill the KV cache with their prompts, and each then needs more pages.
    before = published.stage(f"{model}-decoder")["preemptions"]
    assert at_once(ask, [TALKS[0], TALKS[3]] * 8) == [expected[0], expected[3]] * 8
    decoder = published.stage(f"{model}-decoder")
    assert decoder["preemptions"] > before
    assert decoder["cache_hits"] > 0
    assert encoded == 3


def test_an_answer_about_a_video_equals_transformers(published):
    frames = np.stack([np.asarray(image) for image in (CIRCLE, CIRCLE, SQUARE, SQUARE)])
    processor = tiny.reference(SOURCE)[1]
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "Describe this video."}]}
    inputs = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True),
        videos=[[frames]],
        video_metadata=[VideoMetadata(4, fps=2, duration=2)],
        do_sample_frames=True,
        return_tensors="pt",
    )
    tokens = tiny.reference_tokens(SOURCE, inputs, TOKENS)
    reply = published.ask("together", [("user", [Clip(frames, rate=2), "Describe this video."])], "auto", TOKENS)
    assert summary(reply) == (
        processor.decode(tokens, skip_special_tokens=True),
        inputs["input_ids"].shape[1],
        len(tokens),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_decoder(published, stream):
    body = {"model": "split", "messages": messages([("user", ["hi"])]), "max_tokens": 300, "ignore_eos": True}
    if stream:
        with published.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}):
            assert published.stage("split-decoder")["running"] == 1
    else:
        with pytest.raises(httpx.TimeoutException):
            published.post(timeout=1, **body)
    # An answer that ran to its end would reach 20 pages.
    most = [0]
    eventually(lambda: most.append(published.stage("split-decoder")["kv_pages_held"]) or not most[-1])
    assert max(most) < 10


def test_a_disconnect_stops_the_encoder_unless_another_request_shares_the_image(published):
    def encoder():
        return published.stage("split-encoder")

    def leave_after_a_second(image, detail):
        with pytest.raises(httpx.TimeoutException):
            published.post(timeout=1, model="split", messages=messages([("user", [image])], detail), max_tokens=1)

    before, shared = encoder(), shape("ellipse", "orange", (600, 200))
    leave_after_a_second(shape("ellipse", "pink"), "high")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(leave_after_a_second, shared, "auto")
        eventually(lambda: published.stage("split-encoder")["cache_lookups"] == before["cache_lookups"] + 2)
        assert published.ask("split", [("user", [shared])], "auto", 1).usage.completion_tokens == 1
        first.result()
    assert encoder()["encoded"] == before["encoded"] + 1
    assert encoder()["pieces"] < before["pieces"] + 13
