"""/v1/embeddings and /v1/rerank, over plain HTTP and through other people's clients."""

import numpy as np
import pytest

from benchmarks.embeddings_peer import reference
from tests import tiny_embeddings
from tests.client import at_once
from tests.manual import examples
from tests.pictures import data_url, noise, saved
from tests.product.conftest import KEY

pytestmark = pytest.mark.filterwarnings("ignore:.*ReadOnly:UserWarning")

QUERY = "Which cat?"
TEXTS = ["A cat.", "The dog barks", "Far too long. " * 20, "A bat."]


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    return reference(tiny_embeddings.write("embed", tmp_path_factory.mktemp("embed"))).encode(TEXTS)


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    """The reference's indices and scores, best first."""
    model = reference(tiny_embeddings.write("rerank", tmp_path_factory.mktemp("rerank")), reranks=True)
    return [(each["corpus_id"], pytest.approx(each["score"], abs=1e-4)) for each in model.rank(QUERY, TEXTS)]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def ranked(results):
    return [(each["index"], each["relevance_score"]) for each in results]


def test_openai_embeds_and_reranks(graph, vectors, ranking):
    client = graph.openai
    for options in ({}, {"encoding_format": "float", "user": "someone"}):
        reply = client.embeddings.create(model="embed", input=TEXTS, **options)
        assert_close([each.embedding for each in reply.data], vectors)
    assert [(each.index, each.model_extra.get("truncated")) for each in reply.data[1:3]] == [(1, None), (2, True)]
    reply = client.embeddings.create(model="embed", input=TEXTS[0], dimensions=8)
    assert_close(reply.data[0].embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embed", 7, 7)
    body = {"model": "rerank", "query": QUERY, "documents": TEXTS}
    assert ranked(client.post("/rerank", body=body, cast_to=object)["results"]) == ranking


def test_litellm_embeds_and_reranks(graph, vectors, ranking):
    litellm = pytest.importorskip("litellm", reason="`make test-product` installs the clients")
    url = f"{graph.server.url}/v1"
    for provider in ("openai", "hosted_vllm"):
        reply = litellm.embedding(f"{provider}/embed", TEXTS, api_base=url, api_key=KEY)
        assert_close([each["embedding"] for each in reply.data], vectors)
    for provider, base in {"cohere": f"{url}/rerank", "jina_ai": url, "hosted_vllm": url}.items():
        reply = litellm.rerank(f"{provider}/rerank", QUERY, TEXTS, top_n=3, api_base=base, api_key=KEY)
        assert ranked(reply.results) == ranking[:3], provider


def test_rerank_takes_and_returns_documents_as_objects(graph, ranking):
    documents = [{"text": text} for text in TEXTS]
    body = {"model": "rerank", "query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    reply = graph.http.post("/v1/rerank", json=body).json()
    assert ranked(reply["results"]) == ranking[:2]
    assert [each["document"] for each in reply["results"]] == [documents[index] for index, _ in ranking[:2]]
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] == 17 + 23 + 64 + 17


def test_concurrent_requests_each_get_their_own_vectors(graph, vectors):
    def embed(index):
        inputs = [TEXTS[index % 4], TEXTS[index // 4]] * 40
        return [each.embedding for each in graph.openai.embeddings.create(model="embed", input=inputs).data]

    for index, found in enumerate(at_once(embed, range(16))):
        assert_close(found, vectors[[index % 4, index // 4] * 40])


EMBED = {"model": "embed", "input": TEXTS}
RERANK = {"model": "rerank", "query": QUERY, "documents": TEXTS}


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        ("embeddings", EMBED | {"model": "vision"}, "model", "'vision' does not make embeddings"),
        ("rerank", RERANK | {"model": "embed"}, "model", "'embed' does not rerank"),
        ("chat/completions", {"model": "embed", "messages": [{"role": "user", "content": "a"}]}, "model", "not chat"),
        ("embeddings", EMBED | {"truncate": False}, "input[2]", "limit of 48 tokens"),
        ("rerank", RERANK | {"truncate": False}, "documents[2]", "limit of 64 tokens"),
        ("embeddings", EMBED | {"input": [[5, 6]]}, "input", "token ids are not read"),
        ("embeddings", EMBED | {"input": []}, "input", "at least 1"),
        ("embeddings", EMBED | {"input": ["a"] * 2049}, "input", "limit of 2,048"),
        ("embeddings", EMBED | {"input": ["a", {}]}, "input[1]", "either text or image"),
        ("embeddings", EMBED | {"input": {"image": data_url(saved(noise(0)))}}, "input[0]", "reads only text"),
        ("embeddings", EMBED | {"dimensions": 33}, "dimensions", "have 32"),
        ("rerank", RERANK | {"max_tokens_per_doc": 5}, "max_tokens_per_doc", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(graph, route, body, param, cause):
    response = graph.http.post(f"/v1/{route}", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and cause in error["message"]


def test_the_manuals_example_runs(graph, capsys):
    (code,) = examples("python", "embeddings")
    exec(code.replace("http://127.0.0.1:8000", graph.server.url).replace('"unused"', repr(KEY)), {})
    assert capsys.readouterr().out.startswith(f"{tiny_embeddings.WIDTH} dimensions\n")
