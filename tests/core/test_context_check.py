"""Media that cannot fit the context is refused before most of it is decoded."""

from unittest.mock import Mock

import numpy as np
import pytest

from tests.clips import Clip
from tests.pictures import noise
from tests.pipeline import Pipeline
from triptych.errors import BadRequest
from triptych.types import MediaInfo


@pytest.fixture
def pipeline(checkpoints):
    pipeline = Pipeline(checkpoints["smolvlm"])
    pipeline.media.prepare = Mock(wraps=pipeline.media.prepare)
    return pipeline


async def test_images_that_cannot_fit_are_refused_from_their_headers(pipeline):
    with pytest.raises(BadRequest, match="context holds 1024") as caught:
        await pipeline.tokens([("user", [noise(seed, (200, 200)) for seed in range(64)])])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert pipeline.media.prepare.call_count == 0


async def test_clips_are_decoded_only_until_they_overflow_the_context(pipeline):
    pipeline.media.prepare.side_effect = lambda blob: (MediaInfo(blob.key, (), 400), [])
    with pytest.raises(BadRequest, match="context holds 1024") as caught:
        await pipeline.tokens([("user", [Clip(np.zeros((1, 8, 8, 3), np.uint8))] * 64)])
    assert caught.value.param == "messages"
    # The third overflows it, and up to seven more are being decoded by then.
    assert 3 <= pipeline.media.prepare.call_count <= 10
