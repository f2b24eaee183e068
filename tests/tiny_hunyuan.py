"""A tiny HunyuanImage-3 cut from the published config. Its tensors' names and shapes are outside references'."""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import Siglip2VisionConfig, Siglip2VisionModel

from benchmarks.hunyuan_model import write_config
from tests import published_configs as published

WIDTH, HEAD, HEADS, KV_HEADS, EXPERTS, INNER, LAYERS, VOCABULARY, SLOTS = 64, 16, 8, 2, 4, 32, 2, 384, 12
VAE = {"block_out_channels": [32, 64, 64], "layers_per_block": 1, "latent_channels": 4, "scaling_factor": 0.56}
VAE |= {"ffactor_spatial": 4, "ffactor_temporal": 2}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"patch_size": 4, "num_patches": 16}
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "attention_head_dim": HEAD,
    "max_position_embeddings": 2048,
    "num_experts": EXPERTS,
    "moe_topk": [2] * LAYERS,
    "num_shared_expert": [1] * LAYERS,
    "moe_intermediate_size": [INNER] * LAYERS,
    "head_dim": HEAD,
    "vae": VAE,
    "vit": VIT,
    "vit_processor": {"max_num_patches": SLOTS, "patch_size": VIT["patch_size"]},
    "vit_aligner": {"input_dim": VIT["hidden_size"], "n_embed": WIDTH},
}
# The published config leaves these two sizes to the vendor's defaults.
CONFIG = published.cut(published.HUNYUAN, SIZES) | {"image_base_size": 64, "patch_embed_hidden_dim": 32}
# The variant sets these.
del CONFIG["cfg_distilled"], CONFIG["use_meanflow"]
# By name: the variant, the turns before the prompt, the sizes of the references, the order, and the image's size.
SEQUENCES = {
    "base": ("base", [], [], {}, (64, 64)),
    "base-reference": ("base", [], [(50, 30)], {"revised_prompt": "a dog"}, (48, 80)),
    "instruct": (
        "instruct",
        [],
        [],
        {"system_prompt": "Draw.", "reasoning": "So", "revised_prompt": "a dog"},
        (68, 60),
    ),
    "references": ("instruct", [], [(50, 30), (20, 70), (9, 9)], {"reasoning": "So", "bot_task": "think"}, (64, 64)),
    "turns": (
        "instruct",
        [("system", "Draw."), ("user", "a pig"), ("assistant", "Here:"), ("assistant", (30, 50))],
        [(50, 30)],
        {"bot_task": "image"},
        (128, 32),
    ),
    "distil": ("distil", [], [(50, 30)], {"revised_prompt": "a dog"}, (60, 68)),
}
PROMPT = "a cat"


@cache
def golden():
    return dict(np.load(Path(__file__).parent / "golden" / "hunyuan.npz"))


def seeded(name, shape):
    values = torch.from_numpy(np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32))
    if len(shape) > 1:
        return values / (1 if "wte" in name else values[0].numel() ** 0.5)
    return values / 5 + name.endswith("weight")


def backbone_shapes():
    shapes = {"model.wte": (VOCABULARY, WIDTH), "model.ln_f": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.gate.wg": (EXPERTS, WIDTH)}
    layer |= {"self_attn.qkv_proj": ((HEADS + 2 * KV_HEADS) * HEAD, WIDTH), "self_attn.o_proj": (WIDTH, HEADS * HEAD)}
    layer |= {"self_attn.query_layernorm": (HEAD,), "self_attn.key_layernorm": (HEAD,)}
    for mlp in ("shared_mlp", *(f"experts.{number}" for number in range(EXPERTS))):
        layer |= {f"mlp.{mlp}.gate_and_up_proj": (2 * INNER, WIDTH), f"mlp.{mlp}.down_proj": (WIDTH, INNER)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write(folder, variant, **generation):
    write_config(folder, variant, {"max_new_tokens": 12, "diff_infer_steps": 3} | generation, **CONFIG)
    tower = Siglip2VisionModel(Siglip2VisionConfig(**VIT)).state_dict()
    shapes = backbone_shapes() | json.loads(str(golden()["shapes"]))
    shapes |= {f"vision_model.{name.removeprefix('vision_model.')}": tensor.shape for name, tensor in tower.items()}
    unused = () if variant == "distil" else ("guidance_emb.", "timestep_r_emb.")
    tensors = {name: seeded(name, tuple(shape)) for name, shape in shapes.items() if not name.startswith(unused)}
    save_file(tensors, folder / "model.safetensors")
    return folder
