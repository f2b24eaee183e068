"""Published embedding models and a reranker, in this process, against sentence-transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoProcessor

from benchmarks.embeddings_peer import reference
from tests.pictures import saved, shape
from tests.tiny_embeddings import load
from triptych.types import ImageUrl

QUERY = "How do bees make honey?"
TEXTS = [
    "The train to the coast leaves at seven.",
    "Bees gather nectar from flowers, and dry it in their combs until it is honey.",
    "  Grüße aus Köln!\n蜂蜜は甘い。 🐝 ",
    "",
    "A title [SEP] and </s> its abstract",
    "Wasps hunt other insects, and keep no store for the winter. " * 400,
]
pytestmark = pytest.mark.slow


async def compare_embeddings(source):
    task, _ = load(source)
    result = await task.embed(TEXTS)
    difference = np.abs(result.vectors - reference(source).encode(TEXTS)).max()
    print(f"{source}: {difference:.1e}")
    assert difference < 1e-4
    assert result.truncated == [False] * 5 + [True]


@pytest.mark.parametrize(
    "source",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
        "intfloat/e5-small-v2",
    ],
)
async def test_published_embeddings(source):
    await compare_embeddings(source)


async def test_minilm_embeds_and_reranks():
    await compare_embeddings("sentence-transformers/all-MiniLM-L6-v2")
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    task, _ = load(source)
    scores = (await task.rerank(QUERY, TEXTS)).scores
    difference = np.abs(scores - reference(source, reranks=True).predict([(QUERY, text) for text in TEXTS])).max()
    print(f"{source}: {difference:.1e}")
    assert difference < 1e-4
    assert np.argmax(scores) == 1


async def test_published_siglip():
    source = "google/siglip-base-patch16-224"
    texts = ["a red circle", "a blue square", TEXTS[-1]]
    images = [shape("ellipse", "red"), shape("rectangle", "blue", (500, 300))]
    task, _ = load(source)
    vectors = np.array((await task.embed([*texts, *(ImageUrl(saved(each), "auto", "") for each in images)])).vectors)
    inputs = AutoProcessor.from_pretrained(source)(
        text=texts, images=images, padding="max_length", truncation=True, return_tensors="pt"
    )
    with torch.inference_mode():
        output = AutoModel.from_pretrained(source)(**inputs)
    expected = torch.cat([output.text_model_output.pooler_output, output.vision_model_output.pooler_output]).numpy()
    difference = np.abs(vectors - expected).max()
    print(f"{source}: {difference:.1e}")
    assert difference < 1e-4
    assert (vectors[3:] @ vectors[:2].T).argmax(axis=1).tolist() == [0, 1]
