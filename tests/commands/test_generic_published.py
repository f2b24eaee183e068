"""The generic family on published weights, in float32."""

import pytest

from tests import tiny
from tests.pictures import shape
from tests.pipeline import Pipeline
from tests.test_published import SOURCE

pytestmark = pytest.mark.slow


async def test_smolvlm2_gives_the_tuned_familys_tokens():
    # So flat a picture has only five tiles.
    talk = [("user", [shape("ellipse", "red", (800, 200)), "Describe this image in detail."])]
    expected = await Pipeline(SOURCE).tokens(talk, temperature=0)
    assert await Pipeline(SOURCE, family="generic").tokens(talk, temperature=0) == expected
    assert len(set(expected)) > 10


async def test_gpt2_continues_a_text_as_transformers_does():
    source = "openai-community/gpt2"
    text = "The lighthouse keeper climbed the stairs and"
    tokenizer = tiny.reference(source)[1]
    expected = tiny.reference_tokens(source, tokenizer(text, return_tensors="pt"), 16)
    assert await Pipeline(source).tokens([("user", [text])], 16, temperature=0) == expected
