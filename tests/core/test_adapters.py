"""Adapters that cannot be served, and the choice of an engine. The contract tests run those that can."""

import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.pipeline import Pipeline
from triptych.engines import choice
from triptych.errors import LoadError
from triptych.models.adapters.weights import write_decoder_part


def configured(**changes):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **changes)


def with_tensors(change):
    def damage(folder):
        path = folder / "adapter_model.safetensors"
        save_file(dict(change(name, tensor) for name, tensor in load_file(path).items()), path)

    return damage


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("tower", configured(use_dora=True), "adapter 'a': use_dora is not supported"),
        ("tower", configured(peft_type="IA3"), "peft_type is IA3"),
        ("tower", configured(init_lora_weights="pissa_niter_4"), "pissa_niter_4"),
        ("tower", lambda f: (f / "adapter_config.json").unlink(), "has no adapter_config.json"),
        ("tower", lambda f: (f / "adapter_model.safetensors").unlink(), "only safetensors"),
        ("tower", with_tensors(lambda n, t: (n.replace("lora_B.weight", "bias"), t)), "tensor .* is not supported"),
        ("tower", with_tensors(lambda n, t: (n.replace("fc1", "fc9"), t)), "fc9, but the model has no linear layer"),
        ("tower", with_tensors(lambda n, t: (n, t[:-1] if "lora_B" in n else t)), "of that name and size"),
        ("text", lambda f: None, "native engine cannot run the decoder's part of adapter 'a'"),
    ],
)
def test_a_bad_adapter_names_its_fault(checkpoints, adapters, tmp_path, name, damage, cause):
    damage(folder := shutil.copytree(adapters[name] / "adapter", tmp_path / "copy"))
    with pytest.raises(LoadError, match=cause):
        Pipeline(checkpoints["smolvlm"], adapters={"a": str(folder)})


@pytest.mark.parametrize(("base", "rows"), [("llama", None), ("smolvlm", -1)])
def test_an_adapter_for_another_decoder_is_refused(checkpoints, adapters, tmp_path, base, rows):
    folder = shutil.copytree(adapters["text"] / "adapter", tmp_path / "copy")
    with_tensors(lambda n, t: (n, t[:rows] if "lora_B" in n else t))(folder)
    model = tiny.family(checkpoints[base], adapters={"a": str(folder)}).model
    with pytest.raises(LoadError, match="no linear layer of that name and size"):
        write_decoder_part(model.adapters["a"], checkpoints[base], tmp_path / "part")


def test_a_changed_adapter_has_new_cache_keys(checkpoints, adapters, tmp_path):
    folder = shutil.copytree(adapters["tower"] / "adapter", tmp_path / "copy")

    def key():
        return tiny.family(checkpoints["smolvlm"], adapters={"a": str(folder)}).model.media_source(b"x", "low", "a").key

    before = key()
    configured(lora_alpha=64)(folder)
    assert key() != before


def test_without_vllm_auto_is_native_unless_the_config_needs_vllm(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    log = []

    def opened(**settings):
        return choice.open_engine(tiny.family(checkpoints["llama"], **settings), 0, tmp_path, log.append)

    assert opened().runtime_info["engine"] == "native"
    assert "runs on the native engine, because vLLM is not installed" in log[0]
    with pytest.raises(LoadError, match=r"^vLLM is not installed"):
        opened(engine="vllm")
    with pytest.raises(LoadError, match=r"only vLLM can run decoder\.tensor_parallel, but vLLM is not installed"):
        opened(decoder={"tensor_parallel": 2})
