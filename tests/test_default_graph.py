"""The default graph's published models in their default dtypes, and requests whose replicas are killed."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from benchmarks import pdfs
from benchmarks.server import serving
from tests import tiny
from tests.client import Client, eventually
from tests.manual import ROOT
from tests.pictures import noise, shape

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def graph(checkpoints):
    (application,) = yaml.safe_load((ROOT / "graphs/default.yaml").read_text())["applications"]
    defaults = {name: application["args"]["models"][name] for name in ("vision", "parse")}
    assert "dtype" not in json.dumps(defaults)
    # Only in float32 must an answer that goes on from its last token equal an undisturbed one.
    exact = {"source": str(checkpoints["smolvlm"]), "dtype": "float32", "engine": "native"}
    with serving({"models": defaults | {"exact": exact}}, env={"TRITON_INTERPRET": "0"}) as server:
        yield Client(server)


@pytest.mark.parametrize(("kind", "colour"), [("ellipse", "red"), ("rectangle", "blue")])
def test_the_vision_model_sees_a_colour(graph, kind, colour):
    reply = graph.ask("vision", [("user", [shape(kind, colour), "Describe this image."])], "auto", 24)
    assert colour in reply.choices[0].message.content.lower()


def test_the_parser_reads_a_page(graph):
    lines = ["The harbour opens at dawn.", "Boats leave from the northern bridge.", "The market follows at noon."]
    reply = graph.ocr(pdfs.pdf([pdfs.text(lines, top=130, left=15)], (300, 160)), timeout=900, max_tokens=64)
    (page,) = reply.json()["pages"]
    assert "harbour opens" in page["markdown"]


def replica(graph, deployment):
    """Ray names a replica's process after its deployment."""
    titles = {}
    for process in graph.server.process.children(recursive=True):
        try:
            titles[process] = " ".join(process.cmdline())
        except psutil.NoSuchProcess:
            continue
    (found,) = [process for process, title in titles.items() if f"ServeReplica:triptych:{deployment}" in title]
    return found


def test_a_stream_goes_on_after_its_decoder_is_killed(graph):
    turns = [("user", [noise(0), "Go on."])]
    options = {"max_tokens": 700, "extra_body": {"ignore_eos": True}}
    undisturbed = graph.ask("exact", turns, "low", **options).choices[0].message.content
    decoder = replica(graph, "exact-decoder")
    stream = graph.ask("exact", turns, "low", stream=True, **options)
    decoder.kill()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == undisturbed
    # A new replica wrote the rest of the answer, and only the rest.
    eventually(lambda: 0 < graph.stage("exact-decoder").get("generated", 0) < 700)


def test_a_request_outlives_the_encoder_that_it_waits_for(graph, checkpoints):
    turns = [("user", [noise(1), "What is it?"])]
    expected, _, _ = tiny.reference_answer(checkpoints["smolvlm"], turns, 16)
    decoded = graph.stage("media")["decoded"]
    encoder = replica(graph, "exact-encoder")
    # A suspended encoder holds the request, so the kill cannot come too late.
    encoder.suspend()
    with ThreadPoolExecutor(1) as pool:
        try:
            reply = pool.submit(graph.ask, "exact", turns)
            eventually(lambda: graph.stage("media")["decoded"] > decoded)
        finally:
            encoder.kill()
        assert reply.result().choices[0].message.content == expected
