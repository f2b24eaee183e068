"""`image_tokens` counts from a size alone what preprocessing makes of the pixels."""

import random

import pytest
from PIL import Image

from tests import mrope_cases, tiny, tiny_hunyuan
from triptych.errors import BadRequest

_random = random.Random(0)
SIZES = [(1, 1), (32, 32), (33, 64), (200, 60), (400, 3), (3, 400), (1000, 700)]
SIZES += [(_random.randint(4, limit), _random.randint(4, limit)) for limit in (40, 150, 500) for _ in range(8)]


@pytest.mark.parametrize("name", [*tiny.VISION, *mrope_cases.NAMES, "nemotron", "hunyuan"])
def test_image_tokens_equal_those_of_the_prepared_image(request, tmp_path, name):
    if name in tiny.VISION:
        source = request.getfixturevalue("checkpoints")[name]
    elif name == "nemotron":
        source = request.getfixturevalue("nemotron")
    elif name == "hunyuan":
        source = tiny_hunyuan.write(tmp_path, "instruct")
    else:
        source = request.getfixturevalue("mrope")(name).source
    processor = tiny.processor(source)
    for size in SIZES:
        for detail in ("low", "auto", "high"):
            media_info, _ = processor.prepare("key", Image.new("RGB", size), detail)
            assert processor.image_tokens(*size, detail) == media_info.tokens, (size, detail)


@pytest.mark.parametrize("name", ["keye", "qwen3_vl"])
def test_image_tokens_refuse_a_shape_that_preprocessing_refuses(mrope, name):
    with pytest.raises(BadRequest, match="5000 x 20, and this model's limit is one side 200 times"):
        tiny.processor(mrope(name).source).image_tokens(5000, 20, "auto")
