"""Holds docs/generic-models.md to what each of transformers' image-text-to-text architectures does."""

import re
from pathlib import Path

import pytest

from tests import tiny_generic
from tests.generic_cases import TALKS, check_equals_transformers, generic_pipeline
from triptych.errors import LoadError

pytestmark = pytest.mark.slow

_PAGE = (Path(__file__).parents[1] / "docs" / "generic-models.md").read_text()
_EQUAL, _REFUSED, _UNTESTED = re.split(r"^## .*", _PAGE, flags=re.MULTILINE)[1:]
# GOT-OCR 2's processor takes no prompt without an image.
NEEDS_IMAGE = ("got_ocr2",)


def names(text):
    return [name for name in re.findall(r"`([\w.-]+)`", text) if name in tiny_generic.MODEL_TYPES]


def refusals():
    """Each row of the table has a reason, and the architectures that have it."""
    rows = [line.split("|") for line in _REFUSED.splitlines() if line.startswith("|")]
    return [(name, row[1].strip()) for row in rows for name in names(row[2])]


def test_the_page_has_each_architecture_once():
    listed = [*names(_EQUAL), *(name for name, _ in refusals()), *names(_UNTESTED)]
    assert sorted(listed) == sorted(tiny_generic.MODEL_TYPES)


@pytest.mark.parametrize("model_type", names(_EQUAL))
async def test_the_generic_family_equals_transformers(tmp_path, model_type):
    talks = TALKS[1:] if model_type in NEEDS_IMAGE else TALKS
    await check_equals_transformers(tiny_generic.write(model_type, tmp_path), talks)


@pytest.mark.parametrize(("model_type", "reason"), refusals())
def test_the_generic_family_gives_its_reason(tmp_path, model_type, reason):
    if model_type in tiny_generic.NEED_NO_PROCESSOR:
        tiny_generic.write_default_config(model_type, tmp_path)
    else:
        tiny_generic.write(model_type, tmp_path)
    # The error also names the model's class, its further inputs, or its other kinds of layers.
    words = re.sub(r"^It | further inputs$| layers$", "", reason)
    with pytest.raises(LoadError, match=f"(?i){re.escape(words)}"):
        generic_pipeline(tmp_path)
