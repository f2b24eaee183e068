"""The choice of a model's path and engine, with a stand-in for an installed vLLM."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests import tiny
from triptych.chat import kind
from triptych.engines import choice
from triptych.engines.vllm.whole_family import WHOLE_TEXT, WHOLE_VISION
from triptych.errors import LoadError
from triptych.kinds import resolve_model
from triptych.models import family_choice
from triptych.models.generic.support import GENERIC_IMAGES
from triptych.models.registry import FamilySpec
from triptych.settings import ModelSettings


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


@pytest.mark.parametrize(
    ("device", "settings", "is_native"),
    [
        ("cuda", {}, True),
        ("cpu", {}, False),
        ("cuda", {"engine": "vllm"}, False),
        ("cuda", {"decoder": {"tensor_parallel": 2}}, False),
    ],
)
def test_auto_prefers_native_for_qwen3_vl_on_a_gpu(install_vllm, mrope, device, settings, is_native):
    install_vllm(device, AssertionError("vLLM was started"))
    family = tiny.family(mrope("qwen3_vl").source, **settings)
    assert bool(choice.why_native(family, float(device == "cuda"))) == is_native


def edited(source, tmp_path, **changes):
    folder = shutil.copytree(source, tmp_path / "edited")
    tiny.edit_json(folder / "config.json", **changes)
    return folder


def chosen(source, **settings):
    return resolve_model("m", ModelSettings(source=str(source), **settings)).choice


@pytest.fixture
def mistral(checkpoints, tmp_path):
    """A text model of an architecture that has no family of its own."""
    return edited(checkpoints["llama"], tmp_path, architectures=["MistralForCausalLM"], model_type="mistral")


@pytest.mark.parametrize(
    ("name", "changes", "gap"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, None),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, "sliding-window"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2}, None),
    ],
)
def test_what_a_tuned_family_lacks_goes_to_the_generic_one(checkpoints, tmp_path, name, changes, gap):
    result = chosen(edited(checkpoints[name], tmp_path, **changes))
    assert result.path == ("generic" if gap else "tuned")
    assert not gap or gap in result.passed_over["tuned"]


def test_a_generic_text_model_prefers_vllm_if_that_has_the_model(install_vllm, monkeypatch, mistral, tmp_path):
    install_vllm("cpu", RuntimeError("vLLM was started"))
    family = tiny.family(mistral)
    monkeypatch.setattr(choice, "why_no_model", lambda *_, **__: None)
    assert choice.why_native(family, 0) is None
    assert "does not run on the decoder's device" in choice.why_native(family, 0.5)
    monkeypatch.setattr(choice, "why_no_model", lambda *_, **__: "it has no model for it")
    assert choice.why_native(family, 0) == "it has no model for it"


def test_a_whole_model_is_never_advised_the_native_engine(install_vllm, monkeypatch, mistral, tmp_path):
    install_vllm("cpu", RuntimeError("vLLM was started"))
    monkeypatch.setattr(kind, "whole_family", lambda *_: replace(WHOLE_TEXT, processor=FamilySpec.processor))
    family = tiny.family(mistral, family="whole")
    with pytest.raises(RuntimeError, match=r"^vLLM was started$"):
        choice.open_engine(family, 0, tmp_path, print)
    with pytest.raises(LoadError, match=r"MistralForCausalLM.*does not run on the decoder's device"):
        choice.open_engine(family, 0.5, tmp_path, print)


@pytest.mark.parametrize(
    ("settings", "path"),
    [({}, "generic"), ({"engine": "vllm"}, "whole"), ({"decoder": {"tensor_parallel": 2}}, "whole")],
)
def test_a_generic_model_with_images_goes_whole_if_it_needs_vllm(monkeypatch, mistral, settings, path):
    monkeypatch.setattr(family_choice, "generic_family", lambda *_: GENERIC_IMAGES)
    monkeypatch.setattr(kind, "whole_family", lambda *_: WHOLE_VISION)
    assert chosen(mistral, **settings).path == path


def test_a_path_can_be_forced(checkpoints):
    assert chosen(checkpoints["llama"], family="generic").path == "generic"
    with pytest.raises(LoadError, match=r"with family: whole\. Whole: .*engine: native\.$"):
        chosen(checkpoints["llama"], family="whole", engine="native")


def test_a_refusal_gives_each_paths_reason_and_runs_no_code(monkeypatch, checkpoints, tmp_path):
    monkeypatch.setitem(sys.modules, "vllm", None)
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    folder = edited(checkpoints["llama"], tmp_path, architectures=["OwnModel"], model_type="own", auto_map=code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(
        LoadError, match=r"(?s)OwnModel.*Tuned: .*Generic: .*Whole: vLLM is not .*trust_remote_code: true"
    ):
        chosen(folder)
    assert not (tmp_path / "ran").exists()
