"""Parallelism, speculation, quantisation and `auto`, each on an engine of its own."""

import asyncio
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny, tiny_parse
from tests.contract.test_decoding import TALKS, expected, reference_logits
from tests.core.test_nemotron import GOLDEN, PAGES
from tests.on_vllm.probe import PROBE, is_compiled, tensor_sizes
from tests.pipeline import BEST_DEVICE, EAGER, Pipeline
from triptych.errors import LoadError

needs_two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
TEXTS = [[("user", ["what is this?" * n])] for n in (1, 9, 60)]


def running(source, engine="vllm", vllm=(), **decoder):
    return Pipeline(source, BEST_DEVICE, engine, decoder={"vllm": EAGER | PROBE | dict(vllm), **decoder})


@needs_two_ranks
@pytest.mark.parametrize("key", ["tensor_parallel", "pipeline_parallel"])
async def test_two_ranks_each_hold_a_part_and_equal_transformers(checkpoints, key, monkeypatch):
    source = checkpoints["qwen3"]
    # In eager mode the CPU build skips its warm-up, which is where a pipeline's later ranks get their buffers.
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    warmed = (
        {} if BEST_DEVICE.is_gpu else {"enforce_eager": False, "compilation_config": {"mode": 1, "backend": "eager"}}
    )
    model = running(source, vllm=warmed, **{key: 2})
    with closing(model.engine):
        assert await asyncio.gather(*map(model.tokens, TEXTS)) == [expected(source, talk) for talk in TEXTS]
        layers = [sum(n for name, n in rank.items() if "mlp" in name) for rank in tensor_sizes(model.engine)]
    assert layers == [3 * 96 * 80] * 2


async def test_speculation_changes_no_token_and_auto_picks_vllm(checkpoints):
    source = checkpoints["smolvlm"]
    speculative = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    model = running(source, "auto", speculative=speculative)
    with closing(model.engine):
        answers = await asyncio.gather(*(model.tokens(talk, 60) for talk in TALKS))
        assert model.engine.stats()["accepted"] > 0
    assert answers == [expected(source, talk, 60) for talk in TALKS]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.12", reason="vLLM cannot compile on this torch")
async def test_parses_plugin_is_compiled_and_equals_the_reference(nemotron, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    model = running(nemotron, vllm={"enforce_eager": False, "compilation_config": {"mode": 3}})
    with closing(model.engine):
        readings = await asyncio.gather(*(model.read(page, max_tokens=60, ignore_eos=True) for page in PAGES))
        assert is_compiled(model.engine)
    assert [reading.text for reading in readings] == [tiny_parse.greedy(nemotron, rows, 60) for rows in GOLDEN]


@pytest.mark.skipif(not BEST_DEVICE.is_gpu, reason="only a GPU's memory is measured")
async def test_a_neighbour_that_loads_meanwhile_does_not_shrink_the_kv_cache(checkpoints):
    async def cache_blocks(neighbour_bytes):
        starting = asyncio.ensure_future(asyncio.to_thread(running, checkpoints["qwen3"], vllm={"enforce_eager": True}))
        held = []
        while not (await asyncio.wait([starting], timeout=0.25))[0]:
            if len(held) < 512:
                held.append(torch.empty(neighbour_bytes // 512, dtype=torch.uint8, device="cuda"))
        with closing(starting.result().engine) as engine:
            return engine._llm.vllm_config.cache_config.num_gpu_blocks

    alone = await cache_blocks(0)
    assert await cache_blocks(torch.cuda.mem_get_info()[1] // 2) == pytest.approx(alone, rel=0.002)


async def test_a_quantised_checkpoint_stays_near_its_original(checkpoints, tmp_path):
    """int8 weights by channel, with activations quantised as they come."""
    source = checkpoints["smolvlm"]
    folder = shutil.copytree(source, tmp_path / "int8")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "text_model" in name and name.endswith("_proj.weight")]:
        # Seven bits, because without VNNI a CPU sums pairs of products in 16 bits, which eight would saturate.
        scale = tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 63
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    config |= {"config_groups": {"all": {"targets": ["Linear"], **scheme}}, "ignore": ["lm_head"]}
    tiny.edit_json(folder / "config.json", quantization_config=config)

    model = running(folder, quantization="compressed-tensors")
    with closing(model.engine):
        tokens = await model.tokens(TALKS[1], ignore_eos=True)
    logits = reference_logits(source, TALKS[1], tokens)
    # A wrong token would trail by about 4.
    assert (logits.max(-1).values - logits[range(24), tokens]).max() < 0.5


@pytest.mark.skipif(not BEST_DEVICE.is_gpu, reason="on a CPU, the contract tests run adapters in float32")
async def test_adapters_in_bfloat16_stay_near_pefts_merged_weights(checkpoints, adapters):
    sources = {None: checkpoints["smolvlm"], "both": adapters["both"] / "merged"}
    settings = {"dtype": "bfloat16", "adapters": {"both": str(adapters["both"] / "adapter")}}
    model = Pipeline(sources[None], BEST_DEVICE, "vllm", decoder={"vllm": EAGER}, **settings)
    with closing(model.engine):
        answers = await asyncio.gather(*(model.tokens(TALKS[1], adapter=name, ignore_eos=True) for name in sources))
    for source, tokens in zip(sources.values(), answers, strict=True):
        logits = reference_logits(source, TALKS[1], tokens)
        assert (logits.max(-1).values - logits[range(24), tokens]).max() < 0.5


@pytest.mark.parametrize("argument", [{"enforce_eagre": True}, {"block_size": "many"}])
def test_a_wrong_argument_is_named(checkpoints, argument):
    with pytest.raises(LoadError, match=next(iter(argument))):
        running(checkpoints["qwen3"], vllm=argument)


@pytest.mark.skipif(BEST_DEVICE.is_gpu, reason="on a GPU, adapters need a 16-bit dtype")
async def test_keyes_adapters_run_on_both_stages_and_its_worker_has_no_tower(mrope, tmp_path):
    case = mrope("keye_1_5")
    parts = "self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj"
    tiny.write_plain_adapter(case.source, tmp_path, ["mlp_AR.linear_2", *(f"model.layers.1.{part}" for part in parts)])
    merged = await case.ask(Pipeline(tmp_path / "merged"), case.talks["video"])
    settings = {"decoder": {"vllm": EAGER | PROBE}, "adapters": {"a": str(tmp_path / "adapter")}}
    model = Pipeline(case.source, BEST_DEVICE, "vllm", **settings)
    with closing(model.engine):
        adapted = model.tokens(case.talks["video"], len(merged), logit_bias=case.barred, adapter="a")
        assert await asyncio.gather(adapted, case.ask(model, case.talks["video"])) == [merged, case.answers["video"][1]]
        assert all(name.startswith("language_model.") for name in tensor_sizes(model.engine)[0])
    assert merged != case.answers["video"][1]


def test_auto_runs_ernie_on_the_native_engine(mrope):
    model = Pipeline(mrope("ernie").source, BEST_DEVICE, "auto")
    with closing(model.engine):
        assert model.engine.runtime_info["engine"] == "native"
