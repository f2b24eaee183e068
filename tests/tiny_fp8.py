"""Rewrites a tiny checkpoint in each published FP8 format, beside a twin that transformers has dequantised."""

import json
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests import published_configs as published
from tests import tiny

BLOCK = 16


@dataclass(frozen=True)
class Format:
    strategy: str
    scale_suffix: str
    config: dict | None
    # Scales for activations and the KV cache, by the layer that has them.
    other_scales: tuple[tuple[str, str], ...] = ()


def compressed_tensors(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": strategy, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    return config | {"config_groups": groups, "ignore": ["lm_head", r"re:.*layers\.1\.self_attn\.k_proj"]}


FORMATS = {
    "block": Format("block", "_scale_inv", published.QWEN3_FP8 | {"weight_block_size": [BLOCK, BLOCK]}),
    "ct_tensor": Format("tensor", "_scale", compressed_tensors("tensor")),
    "ct_channel": Format("channel", "_scale", compressed_tensors("channel")),
    "ct_block": Format("block", "_scale", compressed_tensors("block", block_structure=[BLOCK, BLOCK])),
    "modelopt": Format("tensor", "_scale", None, (("", "input_scale"), ("k_proj", "k_scale"), ("v_proj", "v_scale"))),
}
# All of these stay as they are. One of q, k and v does too, so that a merged layer is only partly FP8.
IGNORED = ("embed", "lm_head", ".gate.", "moe_statics", "layers.1.self_attn.k_proj")


def quantize(weight, strategy):
    rows, columns = weight.shape[-2:]
    height, width = {"tensor": (rows, columns), "channel": (1, columns), "block": (BLOCK, BLOCK)}[strategy]
    blocks = weight.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    return (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn), scales.squeeze((-3, -1))


def write(source, folder, name):
    """Returns the FP8 checkpoint and its twin."""
    form = FORMATS[name]
    quantized, twin = (shutil.copytree(source, folder / each) for each in ("fp8", "twin"))
    stored = {key: value for path in source.glob("*.safetensors") for key, value in load_file(path).items()}
    dequantized = dict(stored)
    for key, weight in list(dequantized.items()):
        if (weight.dim() != 2 and ".experts." not in key) or any(part in key for part in IGNORED):
            continue
        stored[key], scales = quantize(weight, form.strategy)
        # The public `convert` takes other keys in the transformers that vLLM's CPU build needs.
        dequantized[key] = Fp8Dequantize(None)._dequantize_one(stored[key], scales, output_dtype=None)
        if form.strategy == "tensor":
            # compressed-tensors stores [1], and ModelOpt a scalar.
            scales = scales.squeeze(-1 if form.config else (-2, -1))
        stored[key + form.scale_suffix] = scales
        layer = key.removesuffix(".weight")
        stored |= {f"{layer}.{scale}": torch.tensor(0.5) for owner, scale in form.other_scales if layer.endswith(owner)}
    for target, tensors in ((quantized, stored), (twin, dequantized)):
        for path in target.glob("model*.safetensors*"):
            path.unlink()
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if form.config:
        tiny.edit_json(quantized / "config.json", quantization_config=form.config)
    else:
        (quantized / "hf_quant_config.json").write_text(json.dumps(published.MODELOPT_FILE))
    return quantized, twin
