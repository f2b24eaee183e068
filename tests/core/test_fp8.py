"""FP8 checkpoints on the native engine, against transformers on weights that it has dequantised."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import published_configs as published
from tests import tiny, tiny_fp8, tiny_mrope
from tests.pipeline import BEST_DEVICE, Pipeline
from triptych.errors import LoadError
from triptych.models import fp8
from triptych.models.network import StepInputs
from triptych.runtime.checkpoints.fp8 import ScaledWeight
from triptych.runtime.checkpoints.weights import open_tensors
from triptych.runtime.fp8 import FP8

TALKS = [[("user", ["what is this?" * n])] for n in (1, 3, 5, 7, 9)]
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux")


@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3", "block"), ("llama", "modelopt"), ("qwen2", "ct_tensor"), ("qwen3_moe", "ct_block")],
)
async def test_fp8_greedy_tokens_equal_transformers(checkpoints, tmp_path, name, form):
    source, twin = tiny_fp8.write(checkpoints[name], tmp_path, form)
    # transformers reads this format itself, and dequantises it where there is no GPU.
    reference = source if form == "block" and not BEST_DEVICE.is_gpu else twin
    expected = [tiny.reference_tokens(reference, tiny.reference_inputs(twin, talk), 24) for talk in TALKS]
    model = Pipeline(source, BEST_DEVICE, decoder={"kv_cache_tokens": 128})
    assert [await model.tokens(talk) for talk in TALKS] == expected
    assert await model.together(map(model.tokens, TALKS * 2)) == expected * 2
    assert model.engine.stats()["preemptions"] > 0
    assert model.engine.stats()["cache_hits"] > 0


@pytest.mark.parametrize(("name", "form"), [("qwen2_5_vl", "ct_channel"), ("qwen3_vl_moe", "block")])
async def test_fp8_with_a_quantised_encoder_equals_transformers(mrope, tmp_path, name, form):
    case = mrope(name)
    source, twin = tiny_fp8.write(case.source, tmp_path, form)
    model = Pipeline(source, BEST_DEVICE)
    rows = await model.rows(case.media["image"])
    torch.testing.assert_close(rows, tiny_mrope.reference_rows(twin, case.media["image"]), atol=1e-4, rtol=0)
    assert (rows - case.rows("image")[0]).abs().max() > 0.01
    assert await case.ask(model, case.talks["image"]) == tiny_mrope.reference_tokens(twin, case.talks["image"], 12)[1]


def kept_in_fp8(monkeypatch, source, **settings):
    """The decoder as a GPU with FP8 loads it. Without a GPU, Triton's interpreter runs its kernels."""
    monkeypatch.setattr(fp8, "has_fp8", lambda device: not device.is_gpu or torch.cuda.get_device_capability() > (8, 8))
    return tiny.family(source, **settings).native_decoder.load(BEST_DEVICE)


def logits_of(network, token_ids):
    def attend(index, queries, kv):
        spec = network.attention_specs[index]
        return spec.attend(queries, kv, spec.visible(range(len(kv)), len(kv), kv.device)).flatten(1)

    token_ids = token_ids.to(BEST_DEVICE.torch)
    positions = torch.arange(len(token_ids), device=token_ids.device)[:, None].repeat(1, network.position_axes)
    return network.logits(network.step(StepInputs(token_ids, positions, attend))).cpu()


@needs_triton
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen2", "modelopt"),
        ("qwen3_moe", "ct_channel"),
        ("qwen3_vl_moe", "block"),
        ("glm4v_moe", "ct_block"),
        ("ernie", "ct_tensor"),
    ],
)
@torch.no_grad()
def test_weights_kept_in_fp8_give_transformers_logits(checkpoints, mrope, monkeypatch, tmp_path, name, form):
    source, twin = tiny_fp8.write(checkpoints.get(name) or mrope(name).source, tmp_path, form)
    network = kept_in_fp8(monkeypatch, source)
    matrices = {key: weight for key, weight in network.layers.named_parameters() if weight.dim() > 1}
    wide = [
        key
        for key, weight in matrices.items()
        if weight.dtype != FP8 and not key.endswith(("gate.weight", "routers", "score_bias"))
    ]
    assert wide == ["1.self_attn.qkv.weight"]
    token_ids = torch.tensor([40, 41])
    expected = tiny.reference(twin)[0](token_ids[None]).logits[0]
    torch.testing.assert_close(logits_of(network, token_ids), expected, atol=1e-4, rtol=0)


@needs_triton
@torch.no_grad()
def test_random_weights_stay_fp8_too(checkpoints, monkeypatch, tmp_path):
    source, _ = tiny_fp8.write(checkpoints["llama"], tmp_path, "modelopt")
    network = kept_in_fp8(monkeypatch, source, weights="random")
    assert (network.layers[1].self_attn.qkv.weight.dtype, network.lm_head.weight.dtype) == (FP8, torch.float32)
    assert 0.5 < logits_of(network, torch.tensor([40])).std() < 2


def test_a_weights_last_blocks_may_be_smaller(tmp_path):
    save_file({"w": torch.ones(3, 6).to(FP8), "s": torch.tensor([[1.0, 2], [3, 4]])}, tmp_path / "model.safetensors")
    stored = open_tensors(tmp_path, str)
    rows = [[1, 1, 1, 1, 2, 2], [1, 1, 1, 1, 2, 2], [3, 3, 3, 3, 4, 4]]
    assert ScaledWeight("w", stored["w"], stored["s"], (2, 4))[...].tolist() == rows


def test_a_missing_or_misshapen_scale_fails_the_load(checkpoints, tmp_path):
    source, _ = tiny_fp8.write(checkpoints["llama"], tmp_path, "block")
    tiny.edit_json(source / "config.json", quantization_config=published.QWEN3_FP8)
    with pytest.raises(LoadError, match=r"q_proj.weight is \[96, 96\].* scales of \[6, 6\].* blocks of \[128, 128\]"):
        Pipeline(source)
    tensors = load_file(source / "model.safetensors")
    del tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(LoadError, match=r"lacks the scale of its FP8 tensor model.layers.0.self_attn.q_proj.weight"):
        Pipeline(source)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        tiny_fp8.compressed_tensors("channel", type="int"),
        tiny_fp8.compressed_tensors("tensor_group", num_bits=4),
        tiny_fp8.compressed_tensors("group", group_size=32),
        tiny_fp8.compressed_tensors("channel") | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
        tiny_fp8.compressed_tensors("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    ],
)
def test_other_quantisations_need_vllm(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(published.LLAMA | {"quantization_config": settings}))
    with pytest.raises(LoadError, match="cannot run a quantised checkpoint in another format than FP8"):
        tiny.family(tmp_path, engine="native")


def test_fp8_needs_vllm_without_a_tuned_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published.QWEN3 | {"quantization_config": published.QWEN3_FP8}))
    model = tiny.family(tmp_path, engine="native").model
    assert not model.needs_vllm
    assert "(FP8)" in replace(model, family_spec=replace(model.family_spec, reads_fp8=False)).needs_vllm
