"""A pipeline's handles on tiny models in this process, as a user's test would have them."""

import asyncio
import io
from typing import Literal

import numpy as np
import pytest
import pytest_asyncio
from PIL import Image
from pydantic import BaseModel

from deployments.api.handles import open_models
from graphs.testing import local_models
from tests import tiny, tiny_pipelines, user_pipelines
from tests.pictures import data_url, noise, saved
from triptych import BadRequest, File
from triptych.errors import TriptychError, Unavailable
from triptych.pipelines.own_stage import BatchedStage
from triptych.settings import Limits

pytestmark = pytest.mark.asyncio(loop_scope="module")
PICTURE = noise(3, (40, 30))
FILE = File(saved(PICTURE))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def models(checkpoints, nemotron):
    def model(source):
        return {"source": str(source), "dtype": "float32", "engine": "native"}

    stages = {
        "lengths": {"source": "tests.user_pipelines:Lengths", "batch_size": 4},
        "misspelt": {"source": "tests.user_pipelines:Lengths", "args": {"units": "words"}},
    }
    args = {"models": {"vision": model(checkpoints["smolvlm"]), "parse": model(nemotron)}, "stages": stages}
    async with local_models(args) as models:
        yield models


async def test_chat_equals_transformers_whole_streamed_and_after_earlier_turns(models, checkpoints):
    vision, options = models["vision"], {"detail": "high", "max_tokens": 8, "temperature": 0}
    expected = tiny.reference_answer(checkpoints["smolvlm"], [("user", [PICTURE, "What?"])], 8)[0]
    assert await vision.chat([FILE, "What?"], **options) == expected
    assert "".join([piece async for piece in vision.stream_chat([FILE, "What?"], **options)]) == expected
    turns = [("system", ["Be brief."]), ("user", ["Hello"]), ("assistant", ["Yes?"]), ("user", ["What?"])]
    earlier = [{"role": role, "content": text} for role, (text,) in turns[1:-1]]
    answer = await vision.chat("What?", system="Be brief.", messages=earlier, **options)
    assert answer == tiny.reference_answer(checkpoints["smolvlm"], turns, 8)[0]


async def test_a_function_is_called_as_it_is(models):
    result = await user_pipelines.label(models, await models.fetch(data_url(FILE.data)), "cats", 2)
    assert (result.category, result.letters, result.copies) == ("cats", 4, 2)


class Verdict(BaseModel):
    colour: Literal["red", "blue"]
    is_round: bool


async def test_extract_returns_the_pydantic_model_or_says_that_it_was_cut(models):
    assert isinstance(await models["vision"].extract([FILE], Verdict, detail="low", temperature=0), Verdict)
    with pytest.raises(BadRequest, match="max_tokens: the answer was cut before it had filled Verdict"):
        await models["vision"].extract([FILE], Verdict, detail="low", max_tokens=2)


async def test_parse_gives_a_document_with_chunks_and_a_filled_schema(models):
    file = File(b"# Fruit\n\nAn apple is red.\n", "fruit.md")
    document = await models["parse"].parse(file, chunk_tokens=64, schema=Verdict)
    assert document.markdown.split("\n\n") == ["# Fruit", "An apple is red."]
    assert [(chunk.headings, chunk.pages) for chunk in document.chunks] == [(["Fruit"], [0])]
    assert isinstance(document.annotation, Verdict)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Hi", {"temperature": 9}, "temperature: Input should be less than or equal to 2"),
        ("Hi", {"max_token": 9}, "max_token: this parameter is not supported"),
        ("Hi", {"n": 2}, "n: chat gives one text"),
        ("Hi", {"detail": "fine"}, "detail: it is auto"),
        ([], {}, "content: it needs at least one"),
        (["Hi", File(b"not a picture")], {}, r"content\[1\]: "),
    ],
)
async def test_a_wrong_call_is_refused_with_its_cause(models, content, options, message):
    with pytest.raises(BadRequest, match=message):
        await models["vision"].chat(content, **options)


async def test_a_method_of_another_kind_is_refused(models):
    with pytest.raises(BadRequest, match="'vision' does not make embeddings"):
        await models["vision"].embed(["a"])
    with pytest.raises(BadRequest, match="'vision' is a model, and not one of the config's stages"):
        await models["vision"]("a")
    with pytest.raises(BadRequest, match="'lengths' does not chat"):
        await models["lengths"].chat("a")


async def test_a_stage_batches_concurrent_items_and_an_item_fails_alone(models):
    await models["lengths"]("It is loaded now.")
    results = await asyncio.gather(*(models["lengths"]("a" * n) for n in range(6)))
    assert results == [{"letters": n, "batch": 4 if n < 4 else 2} for n in range(6)]
    texts = ["a", "raise in the stage", "abc"]
    first, failure, last = await asyncio.gather(*map(models["lengths"], texts), return_exceptions=True)
    assert (first["letters"], last["letters"]) == (1, 3)
    assert isinstance(failure, TriptychError)
    assert failure.message == "stage 'lengths' raised ZeroDivisionError: no such length"
    with pytest.raises(Unavailable, match=r"Lengths cannot be made from its `args`: .*'units'"):
        await models["misspelt"]("a")


async def test_a_stage_that_changes_its_items_is_given_them_unchanged_when_they_run_again():
    def in_cents(items):
        for item in items:
            item["price"] *= 100
        return [item["price"] / item["count"] for item in items]

    stage = BatchedStage("cents", in_cents, 4)
    calls = [stage.process({"price": 1, "count": count}) for count in (1, 0)]
    good, bad = await asyncio.gather(*calls, return_exceptions=True)
    assert (good, bad.code) == (100, "pipeline_failed")


async def test_generate_image_equals_diffusers(tmp_path):
    source = tiny_pipelines.write("sd", tmp_path)
    async with local_models({"models": {"image": {"source": str(source), "dtype": "float32"}}}) as models:
        file = await models["image"].generate_image("a cat", seed=1, size="64x64", num_inference_steps=2)
        with pytest.raises(BadRequest, match="mask: it needs images"):
            await models["image"].generate_image("a cat", mask=file)
    expected = tiny_pipelines.reference(source, "a cat", 1, (64, 64), num_inference_steps=2)
    assert np.abs(np.asarray(Image.open(io.BytesIO(file.data)), float) - expected).max() <= 1


async def test_calls_that_outlive_their_run_are_cancelled(models):
    catalog = models["vision"]._catalog
    with open_models(catalog, Limits()) as own:
        call = asyncio.ensure_future(own["vision"].chat("Go on.", max_tokens=200, ignore_eos=True))
        await asyncio.sleep(0)
        assert catalog.requests == 1
    with pytest.raises(asyncio.CancelledError):
        await call
    assert catalog.requests == 0
