"""What `engine: auto` does about vLLM's errors, with a stand-in for an installed vLLM."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from tests import tiny
from triptych.chat import kind
from triptych.engines import choice
from triptych.errors import LoadError
from triptych.types import ChatOptions, Message


@pytest.fixture
def install_vllm(monkeypatch):
    def install(device, error):
        def start(family, gpu_memory):
            raise error

        platforms = SimpleNamespace(current_platform=SimpleNamespace(device_type=device))
        monkeypatch.setattr(choice, "NativeEngine", lambda *_: "native")
        monkeypatch.setattr(choice, "find_spec", lambda name: True)
        monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
        monkeypatch.setitem(sys.modules, "triptych.engines.vllm.engine", SimpleNamespace(VllmEngine=start))

    return install


@pytest.mark.parametrize(
    ("error", "is_final"),
    [(RuntimeError("CUDA out of memory"), False), (ImportError("libcudart"), False), (LoadError("refused"), True)],
)
def test_auto_reports_a_vllm_that_fails_to_start(install_vllm, checkpoints, tmp_path, error, is_final):
    install_vllm("cpu", error)
    with pytest.raises(Exception, match=f"vLLM failed to start .*{error}.* set engine: native") as caught:
        choice.open_engine(tiny.family(checkpoints["llama"]), 0, tmp_path, print)
    assert isinstance(caught.value, LoadError) == is_final


@pytest.mark.parametrize(
    ("name", "device", "reason"), [("llama", "cuda", "does not run on the decoder's device"), ("ernie", "cpu", "ERNIE")]
)
def test_auto_is_native_for_what_vllm_does_not_run(install_vllm, checkpoints, mrope, tmp_path, name, device, reason):
    install_vllm(device, AssertionError("vLLM was started"))
    family = tiny.family(checkpoints[name] if name in checkpoints else mrope(name).source)
    log = []
    assert choice.open_engine(family, 0, tmp_path, log.append) == "native"
    assert reason in log[0]


@pytest.fixture
def mistral(checkpoints, tmp_path):
    """A text model of an architecture that has no family of its own."""
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "mistral")
    tiny.edit_json(folder / "config.json", architectures=["MistralForCausalLM"], model_type="mistral")
    return folder


def test_an_unknown_text_model_has_only_a_processor_and_goes_to_vllm(install_vllm, monkeypatch, mistral, tmp_path):
    install_vllm("cpu", RuntimeError("vLLM was started"))
    monkeypatch.setattr(kind, "find_spec", lambda name: True)
    family = tiny.family(mistral)
    assert (family.encoder, family.native_decoder, family.model.family_spec.modalities) == (None, None, ())
    assert family.processor.prompt([Message("user", ("hi",))], ChatOptions()).token_ids
    # The error does not advise the native engine, which cannot run this model.
    with pytest.raises(RuntimeError, match=r"^vLLM was started$"):
        choice.open_engine(family, 0, tmp_path, print)
    with pytest.raises(LoadError, match=r"MistralForCausalLM.*does not run on the decoder's device"):
        choice.open_engine(family, 0.5, tmp_path, print)


@pytest.mark.parametrize(("engine", "cause"), [("native", "engine: native"), ("auto", "vLLM is not installed")])
def test_an_unknown_text_model_is_refused_at_planning_without_vllm(monkeypatch, mistral, engine, cause):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(LoadError, match=rf"MistralForCausalLM.*{cause}.*\[vllm\] extra.*LlamaForCausalLM"):
        tiny.family(mistral, engine=engine)


def test_an_unknown_vision_language_model_is_refused(monkeypatch, mistral):
    monkeypatch.setattr(kind, "find_spec", lambda name: True)
    tiny.edit_json(mistral / "config.json", architectures=["LlavaForConditionalGeneration"])
    with pytest.raises(LoadError, match=r"LlavaForConditionalGeneration.*one of these"):
        tiny.family(mistral)
