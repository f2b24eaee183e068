import pytest

from tests.on_vllm.probe import PROBE
from tests.pipeline import BEST_DEVICE, EAGER, Pipeline


@pytest.fixture(scope="package")
def source(checkpoints):
    return checkpoints["smolvlm"]


@pytest.fixture(scope="package")
def model(source, engine, served_adapters):
    """The tiny SmolVLM on the engine that --engine names. Its KV cache is small enough to force pre-emption."""
    decoder = {"kv_cache_tokens": 1024, "vllm": EAGER | PROBE if engine == "vllm" else {}}
    pipeline = Pipeline(source, BEST_DEVICE, engine, decoder=decoder, adapters=served_adapters)
    assert pipeline.engine.runtime_info["engine"] == engine
    yield pipeline
    pipeline.engine.close()
