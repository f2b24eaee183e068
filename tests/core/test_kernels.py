"""Each kernel against transformers' own layers, or a dense product, in float32."""

import sys
from importlib import import_module

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from transformers.models.ernie4_5_vl_moe import modeling_ernie4_5_vl_moe as ernie
from transformers.models.glm4v import modeling_glm4v as glm4v
from transformers.models.glm4v_moe import modeling_glm4v_moe as glm_moe
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from tests.gpu_targets import TARGETS
from triptych.engines.native.attention import CpuAttention, GpuAttention, TorchAttention
from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import BLOCK_SIZE, blocks_for
from triptych.engines.native.kv_cache import LayerCache
from triptych.engines.native.request import Request
from triptych.engines.native.scheduler import Work
from triptych.runtime import kernels
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.kernels.gpu import tiles
from triptych.runtime.rotary import Angles, Rotary
from triptych.types import Prompt, SamplingParams

GPU = torch.cuda.is_available()
CASES = [("torch_ops", torch.float32), ("torch_ops", torch.bfloat16)]
if sys.platform == "linux":
    # Triton's interpreter has no bfloat16.
    CASES += [("cpu.ops", torch.float32), ("cpu.ops", torch.bfloat16), ("gpu.ops", torch.float32)]
    CASES += [("gpu.ops", torch.bfloat16), ("gpu.ops", torch.float16)] * GPU


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def case(request):
    name, dtype = request.param
    torch.manual_seed(0)
    device = "cuda" if GPU and name == "gpu.ops" else "cpu"
    return import_module(f"triptych.runtime.kernels.{name}"), lambda *shape: torch.randn(*shape).to(device, dtype)


def assert_near(ours, expected):
    tolerance = 2e-5 if ours.dtype == torch.float32 else 0.03
    torch.testing.assert_close(ours.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def exact(*tensors):
    return [tensor.to("cpu", torch.float32, copy=True) for tensor in tensors]


def norm(x, weight):
    layer = llama.LlamaRMSNorm(len(weight), eps=0.01).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer(x)


def test_add_rms_norm(case):
    ops, random = case
    residual, x, weight = random(5, 72), random(5, 72), random(72)
    a, b, w = exact(residual, x, weight)
    assert_near(ops.add_rms_norm_(residual, x, weight, 0.01), norm(a + b, w))
    assert_near(residual, a + b)


def test_add_layer_norm(case):
    ops, random = case
    residual, x, layer = random(5, 72) + 3, random(5, 72), torch.nn.LayerNorm(72, 0.01).requires_grad_(False)
    layer.weight.data, layer.bias.data = random(72), random(72)
    a, b, weight, bias = exact(residual, x, layer.weight, layer.bias)
    centred = a + b - (a + b).mean(1, keepdim=True)
    assert_near(ops.add_layer_norm_(residual, x, layer), norm(centred, weight) + bias)
    assert_near(residual, a + b)


@pytest.mark.parametrize(("dim", "lengths"), [(72, (128, 1, 150)), (8, (5, 5)), (64, (70,)), (48, (3, 64))])
def test_attention_stays_within_a_span(case, dim, lengths):
    ops, random = case
    qkv = random(sum(lengths), 3, 2, dim)
    (q, k, v), span = exact(qkv)[0].unbind(1), torch.repeat_interleave(torch.tensor(lengths))
    scores = (torch.einsum("qhd,khd->hqk", q, k) / dim**0.5).masked_fill(span[:, None] != span, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
    assert_near(ops.attend_varlen(*qkv.unbind(1), lengths), expected)


def test_silu_mul(case):
    ops, random = case
    x = random(3, 2 * 1100)
    gate, up = exact(x)[0].chunk(2, dim=1)
    assert_near(ops.silu_mul(x), F.silu(gate) * up)


# name: (transformers' module, its config and rotary classes, sections, the part that turns, our layout, adjacent)
ROTARIES = {
    "llama": (llama, hf.LlamaConfig, "LlamaRotaryEmbedding", None, 1.0, None, False),
    "qwen2_vl": (qwen2_vl, hf.Qwen2VLTextConfig, "Qwen2VLRotaryEmbedding", [4, 10, 10], 1.0, "bands", False),
    "qwen3_vl": (qwen3_vl, hf.Qwen3VLTextConfig, "Qwen3VLTextRotaryEmbedding", [10, 7, 7], 1.0, "interleaved", False),
    "glm4v": (glm4v, hf.Glm4vTextConfig, "Glm4vTextRotaryEmbedding", [2, 5, 5], 0.5, "bands", True),
    "glm4v_moe": (glm_moe, hf.Glm4vMoeTextConfig, "Glm4vMoeTextRotaryEmbedding", [2, 5, 5], 0.5, "bands", False),
    "ernie": (
        ernie,
        hf.Ernie4_5_VLMoeTextConfig,
        "Ernie4_5_VLMoeTextRotaryEmbedding",
        [9, 9, 6],
        1.0,
        "time_last",
        True,
    ),
}


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("name", ROTARIES)
def test_mrope_rotation_equals_transformers(case, monkeypatch, name, normed):
    (ops, random), (library, config_class, rotary_class, sections, part, layout, adjacent) = case, ROTARIES[name]
    if normed and ops.__name__.endswith("gpu.ops"):
        monkeypatch.setattr("triptych.runtime.kernels.gpu.rotary._MANY_TOKENS", 1)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": part}
    rope |= {"mrope_section": sections} if sections else {}
    config = config_class(
        hidden_size=96, num_attention_heads=2, num_key_value_heads=2, head_dim=48, rope_parameters=rope
    )
    qkv, weights, positions = random(4, 15, 48), (random(48), random(48)), torch.randint(200_000, (3, 1, 4))
    q, k, v = exact(qkv)[0].split([9, 3, 3], dim=1)
    if normed:
        q, k = (norm(part, weight) for part, weight in zip((q, k), exact(*weights), strict=True))
    cos, sin = getattr(library, rotary_class)(config)(q, positions if layout else positions[0])
    if cos.dim() == 4:
        q, k = library.apply_multimodal_rotary_pos_emb(q[None], k[None], cos, sin, sections, 2)
    else:
        q, k = getattr(library, "apply_rotary_pos_emb", llama.apply_rotary_pos_emb)(q[None], k[None], cos, sin, 2)
    ours = positions[: 3 if layout else 1, 0].T.contiguous().to(qkv.device)
    angles = Angles(Rotary.of(config, 48, qkv.device, layout, adjacent), ours)
    ops.rotate_(qkv[:, :12], angles, 9, weights if normed else None, 0.01)
    assert_near(qkv, torch.cat((q[0], k[0], v), dim=1))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 24), (2, 2, 64), (8, 2, 128)])
@pytest.mark.parametrize(
    "spans", [[(140, 141)], [(0, 50), (0, 1), (70, 71), (35, 100), (15, 16)], [(0, 3), (60, 76), (14, 21), (31, 33)]]
)
def test_paged_attention(case, monkeypatch, heads, kv_heads, dim, spans, window=0, soft_cap=0.0, has_sinks=False):
    ops, random = case
    monkeypatch.setattr(kernels, "on", lambda tensor: ops)
    cache, free = (
        random(40, BLOCK_SIZE, 2 * kv_heads, dim),
        list(np.random.default_rng(0).permutation(np.arange(1, 40))),
    )
    works = [Work(Request(Prompt([0] * end), (), SamplingParams(1)), start, end) for start, end in spans]
    for work in works:
        work.request.block_table = [free.pop() for _ in range(blocks_for(work.end))]
        # Another request has left something in the rest of the last block.
        cache[work.request.block_table[-1], work.end % BLOCK_SIZE or BLOCK_SIZE :] = torch.nan
    batch = Batch.of(works, axes=1)
    qkv = random(len(batch.token_ids), heads + 2 * kv_heads, dim)
    before, rows = exact(cache, qkv)
    sinks = 2 * random(heads).float() if has_sinks else None
    caches = [LayerCache(cache, AttentionSpec(heads, kv_heads, dim, dim**-0.5, window, soft_cap, sinks))]

    if ops.__name__.endswith("gpu.ops"):
        attend = GpuAttention.of(caches, batch)
    elif ops.__name__.endswith("cpu.ops"):
        attend = CpuAttention(caches, batch)
    else:
        attend = TorchAttention(caches, batch)
    out = attend(0, qkv[:, :heads], qkv[:, heads:])

    for (request, start, end), row in zip(works, batch.first_rows, strict=True):
        new = rows[row : row + end - start]
        stored = torch.cat((before[request.block_table].flatten(0, 1)[:start], new[:, heads:]))
        k, v = (part.repeat_interleave(heads // kv_heads, dim=1) for part in stored.chunk(2, dim=1))
        scores = torch.einsum("qhd,khd->hqk", new[:, :heads], k) / dim**0.5
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        scores[:, torch.arange(end) > torch.arange(start, end)[:, None]] = -torch.inf
        if window:
            scores[:, torch.arange(end) <= torch.arange(start, end)[:, None] - window] = -torch.inf
        weights = scores.softmax(-1)
        if has_sinks:
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - exact(sinks)[0][:, None, None])
        assert_near(out[row : row + end - start], torch.einsum("hqk,khd->qhd", weights, v).flatten(1))
        assert_near(cache[request.block_table].flatten(0, 1)[:end], stored)


@pytest.mark.parametrize(
    "options", [{"window": 5}, {"window": 70, "has_sinks": True}, {"soft_cap": 1.5}], ids=lambda each: "-".join(each)
)
def test_paged_attention_with_windows_caps_and_sinks(case, monkeypatch, options):
    test_paged_attention(case, monkeypatch, 6, 2, 24, [(200, 201), (3, 4), (130, 165), (0, 9)], **options)


@pytest.mark.parametrize("case", [case for case in CASES if case[0] == "gpu.ops"], indirect=True, ids=str)
@pytest.mark.parametrize("dim", [256, 512])
def test_paged_attention_with_wide_heads(case, monkeypatch, dim):
    test_paged_attention(case, monkeypatch, 8, 1, dim, [(40, 41), (20, 31)])


@pytest.mark.parametrize("case", [case for case in CASES if case[0] == "gpu.ops"], indirect=True, ids=str)
@pytest.mark.parametrize("target", [75, 86] if GPU else [75])
def test_attention_with_a_smaller_gpus_tiles(case, monkeypatch, target):
    """Any GPU that has as much shared memory can run them, and so can the interpreter."""
    if GPU and tiles.gpu_limits(torch.device("cuda")).shared_memory < TARGETS[target].shared_memory:
        pytest.skip("this GPU has less shared memory")
    monkeypatch.setattr(tiles, "gpu_limits", lambda device: TARGETS[target])
    # A group of seven heads lies across the border of two tiles, and a group of 32 fills two tiles when decoding.
    test_paged_attention(case, monkeypatch, 14, 2, 128, [(30, 36)])
    test_attention_stays_within_a_span(case, 128, (33,))
    if GPU:
        for heads, kv_heads, dim in [(14, 2, 128), (32, 1, 256), (8, 2, 64)]:
            test_paged_attention(case, monkeypatch, heads, kv_heads, dim, [(140, 141)])
            test_paged_attention(case, monkeypatch, heads, kv_heads, dim, [(0, 50), (70, 71), (35, 100)])
        test_attention_stays_within_a_span(case, 72, (128, 1, 150))
