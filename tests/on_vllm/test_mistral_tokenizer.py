"""vLLM installs mistral-common, which changes the tokenizer that transformers picks for Mistral's checkpoints."""

import pytest

from tests import tiny, tiny_generic
from tests.core.test_generic import write_text_model
from triptych.types import ChatOptions, Message

pytest.importorskip("mistral_common")


@pytest.mark.parametrize(("write", "model_type"), [(write_text_model, "mistral"), (tiny_generic.write, "mistral3")])
def test_a_tekken_file_does_not_replace_the_checkpoints_tokenizer(tmp_path, write, model_type):
    write(model_type, tmp_path)
    messages = [Message("user", ("what is this?",))]
    expected = tiny.processor(tmp_path).prompt(messages, ChatOptions()).token_ids
    (tmp_path / "tekken.json").write_text("{}")
    assert tiny.processor(tmp_path).prompt(messages, ChatOptions()).token_ids == expected
