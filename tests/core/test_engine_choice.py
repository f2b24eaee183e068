"""What `engine: auto` does about vLLM's errors, with a stand-in for an installed vLLM."""

import sys
from types import SimpleNamespace

import pytest

from tests import tiny
from triptych.engines import choice
from triptych.errors import LoadError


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
