"""whisper-tiny's published weights in two deployments that start at zero replicas."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.server import serving
from tests import tiny_whisper
from tests.client import Client, at_once, eventually
from tests.speech import speak, story
from triptych.transcription.types import Transcript

pytestmark = pytest.mark.slow
SOURCE = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def graph():
    model = {"source": SOURCE, "encoder": {"min_replicas": 0}, "decoder": {"min_replicas": 0}}
    policy = {"policy_function": "cluster.autoscaling:policy"}
    with serving({"models": {"speech": model}}, autoscaling_policy=policy) as server:
        yield Client(server)


def transcribe(graph, speech):
    create = graph.openai.audio.transcriptions.create
    reply = create(model="speech", file=speech, response_format="verbose_json", timeout=600)
    segments = [each.to_dict() | {"text": each.text.strip()} for each in reply.segments]
    return Transcript(**reply.to_dict() | {"segments": segments})


def count(graph, name):
    return graph.stage("speech-decoder").get(name, 0)


def test_requests_wake_the_stages_and_equal_transformers(graph):
    assert graph.stage("speech-encoder")["replicas"] == graph.stage("speech-decoder")["replicas"] == 0
    speeches = [speak(story(sentences)) for sentences in (2, 4, 6, 11)]
    for speech, transcript in zip(speeches, at_once(lambda each: transcribe(graph, each), speeches), strict=True):
        tiny_whisper.assert_equal(transcript, tiny_whisper.reference(SOURCE, speech))


def test_five_minutes_equal_transformers_though_both_replicas_are_killed(graph):
    speech = speak(story(96))
    before = count(graph, "windows")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(transcribe, graph, speech)
        eventually(lambda: count(graph, "windows") > before + 1, 180)
        replicas = [
            process
            for process in graph.server.process.children(recursive=True)
            if any(name in " ".join(process.cmdline()) for name in (":speech-encoder", ":speech-decoder"))
        ]
        assert len(replicas) == 2
        for replica in replicas:
            replica.kill()
        transcript = reply.result()
    assert transcript.duration > 300
    tiny_whisper.assert_equal(transcript, tiny_whisper.reference(SOURCE, speech))


def test_a_disconnect_stops_the_work(graph):
    before = count(graph, "windows")
    request = httpx.Request("POST", f"{graph.server.url}/v1/audio/transcriptions", files={"file": speak(story(120))})
    head = "".join(f"{key}: {value}\r\n" for key, value in request.headers.items())
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(f"POST {request.url.path} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        eventually(lambda: count(graph, "windows") > before, 180)
    # Once a request of one window has the decoder to itself, the recording has stopped or ended.
    for probes in itertools.count(1):  # noqa: B007
        windows = count(graph, "windows")
        transcribe(graph, speak(story(2)))
        if (count(graph, "windows"), count(graph, "running")) == (windows + 1, 0):
            break
    assert count(graph, "windows") - before - probes < 13, "it decoded all six minutes"
