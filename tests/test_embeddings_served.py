"""A model for text and images in a graph of its own: waking from no replicas, a killed replica, and the Batch API."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.server import serving
from tests import tiny_embeddings
from tests.client import Client, eventually
from tests.pictures import data_url, noise, saved
from triptych.types import ImageUrl

pytestmark = pytest.mark.slow

URL = data_url(saved(noise(0)))
TEXTS = [f"Text {number}" for number in range(200)]
BODY = {"model": "clip", "input": [{"image": URL}, *TEXTS]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_embeddings.write("clip", tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def graph(source):
    model = {"source": str(source), "dtype": "float32", "encoder": {"min_replicas": 0}}
    with serving({"models": {"clip": model}}) as server:
        yield Client(server)


@pytest.fixture
async def expected(source):
    task, _ = tiny_embeddings.load(source)
    return (await task.embed([ImageUrl(URL, "auto", ""), *TEXTS])).vectors


def assert_answers(reply, expected):
    np.testing.assert_allclose([each["embedding"] for each in reply["data"]], expected, atol=1e-4, rtol=0)


def test_it_wakes_and_a_request_outlives_its_replica(graph, expected):
    assert_answers(graph.http.post("/v1/embeddings", json=BODY).json(), expected)
    processes = graph.server.process.children(recursive=True)
    (replica,) = [each for each in processes if "clip-encoder" in " ".join(each.cmdline()[:1])]
    decoded = graph.stage("media")["decoded"]
    # A stopped replica cannot answer, so the request is unfinished when the replica dies.
    replica.suspend()
    with ThreadPoolExecutor(1) as pool:
        try:
            response = pool.submit(graph.http.post, "/v1/embeddings", json=BODY)
            eventually(lambda: graph.stage("media")["decoded"] > decoded)
        finally:
            replica.kill()
        assert_answers(response.result().json(), expected)


def test_a_batch_gives_the_same_vectors(graph, expected):
    client = graph.openai
    file = client.files.create(file=json.dumps({"custom_id": "a", "body": BODY}).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed", 300)
    output = client.files.content(client.batches.retrieve(batch.id).output_file_id)
    assert_answers(json.loads(output.text)["response"]["body"], expected)
