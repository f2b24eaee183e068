import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.server import serving
from tests.client import Client
from tests.pipeline import EAGER

KEY = "a key"
LIMITS = {"max_requests": 24, "max_body_bytes": 2**20, "max_pixels": 10**6, "max_images": 8, "max_pages": 300}


@pytest.fixture(scope="package")
def graph(checkpoints, tmp_path_factory, engine, served_adapters, nemotron):
    """One graph of tiny models under `triptych serve`, for this folder's tests. `vision` and `parse` use `engine`."""
    broken = shutil.copytree(checkpoints["llama"], tmp_path_factory.mktemp("broken"), dirs_exist_ok=True)
    tensors = load_file(broken / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, broken / "model.safetensors")

    def model(name, **settings):
        return {"source": str(checkpoints[name]), "dtype": "float32", "engine": "native", **settings}

    models = {
        "vision": model(
            "smolvlm",
            engine=engine,
            adapters=served_adapters,
            encoder={"min_replicas": 2},
            decoder={"kv_cache_tokens": 2048, "vllm": EAGER if engine == "vllm" else {}},
        ),
        "parse": model(
            "smolvlm",
            source=str(nemotron),
            engine=engine,
            placement="together",
            decoder={"vllm": EAGER if engine == "vllm" else {}},
        ),
        "joined": model("idefics3", placement="together"),
        "sleepy": model("qwen3", decoder={"min_replicas": 0, "max_replicas": 2, "max_running": 1}),
        "broken": model("llama", source=str(broken)),
        "absent": model("llama", source=str(broken / "no such folder")),
    }
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0}
    scaling |= {"downscale_delay_s": 5, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    with serving(
        {"models": models, "limits": LIMITS, "cache": {"max_bytes": 2**20}},
        env={**os.environ, "TRIPTYCH_API_KEY": KEY, "TRITON_INTERPRET": "0"},
        deployments=[{"name": "sleepy-decoder", "autoscaling_config": scaling}],
    ) as server:
        yield Client(server, KEY)
