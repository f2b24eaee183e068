"""`jpeg_decoding: reduced` gives the encoder nearly the pixels of a full decoding, in the same layout."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests import tiny
from tests.pictures import noise, saved
from tests.pipeline import PAGES
from triptych.chat.processor import MediaProcessor
from triptych.errors import BadRequest, LoadError
from triptych.media.images import decode_image
from triptych.settings import Limits
from triptych.types import Document, PageRef

PHOTO = noise(0, (9, 5)).resize((1001, 603), Image.Resampling.BICUBIC)


def jpeg(orientation=1, image=PHOTO, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(image, "JPEG", exif=exif, quality=95, **options)


def prepared(source, data, detail="auto", **settings):
    model = tiny.family(source, **settings).model
    return MediaProcessor(model, Limits(), PAGES).prepare(model.media_source(data, detail))


@pytest.mark.parametrize(
    ("data", "target", "size"),
    [
        (jpeg(), (125, 75), (126, 76)),
        (jpeg(), (126, 75), (251, 151)),
        (jpeg(), (100, 300), (501, 302)),
        (jpeg(), (501, 100), (1001, 603)),
        (jpeg(), None, (1001, 603)),
        (jpeg(6), (100, 300), (302, 501)),
        (jpeg(6), (75, 125), (76, 126)),
        (jpeg(image=PHOTO.convert("CMYK"), progressive=True), (250, 150), (251, 151)),
        (saved(PHOTO), (125, 75), (1001, 603)),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_a_jpeg_is_decoded_upright_and_never_below_the_models_size(data, target, size):
    image = decode_image(data, 10**7, resized_size=lambda width, height: target)
    assert (image.size, image.mode) == (size, "RGB")
    expected = decode_image(data, 10**7).resize(size, Image.Resampling.BOX)
    assert np.abs(np.asarray(image, np.int16) - expected).mean() < 4


def test_a_jpeg_is_not_reduced_to_a_size_that_the_model_would_resize_differently():
    image = decode_image(jpeg(), 10**7, resized_size=lambda width, height: (100, 60 if width > 200 else 61))
    assert image.size == (251, 151)


def test_a_jpeg_that_is_cut_off_is_still_refused():
    with pytest.raises(BadRequest, match="damaged or cut off"):
        decode_image(jpeg()[:5000], 10**7, resized_size=lambda width, height: (10, 10))


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "keye"])
def test_a_reduced_jpeg_has_the_same_tokens_nearly_the_same_pixels_and_a_key_of_its_own(checkpoints, mrope, name):
    source = checkpoints[name] if name == "smolvlm" else mrope(name).source
    full_info, full = prepared(source, jpeg(8), max_pixels=20_000)
    info, reduced = prepared(source, jpeg(8), max_pixels=20_000, jpeg_decoding="reduced")
    assert info.key != full_info.key
    assert replace(info, key=full_info.key) == full_info
    assert 0 < np.abs(np.array(reduced, np.int16) - full).mean() < 4


def test_a_scanned_page_is_decoded_in_full(checkpoints):
    page = PageRef(Document("scan", 0, jpeg()), 0)
    _, full = prepared(checkpoints["smolvlm"], page)
    _, reduced = prepared(checkpoints["smolvlm"], page, jpeg_decoding="reduced")
    assert np.array_equal(full, reduced)


def test_a_model_without_images_refuses_the_setting(checkpoints):
    with pytest.raises(LoadError, match="no use for jpeg_decoding"):
        tiny.processor(checkpoints["llama"], jpeg_decoding="reduced")
