"""Tiny seeded Keye checkpoints cut from Preview's published config, and the media that keye.npz has answers for."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file

from tests import published_configs as published
from tests import tiny
from tests.clips import Clip, scenes
from tests.pictures import noise
from tests.tiny_mrope import QWEN, TEXT, decoder_sizes, tokenizer

VERSIONS = {"keye": "Keye", "keye_1_5": "KeyeVL1_5"}
WIDTH, MLP, LAYERS = 48, 40, 2
TOWER = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
TOWER |= {"image_size": 75}
PIXELS = published.cut(published.KEYE_PREPROCESSOR, {"max_pixels": 30 * 28**2})
# The video has slow frames and fast ones, and its time axis reaches further than its height and width.
MEDIA = {
    "image": noise(0, (200, 120)),
    "video": Clip(scenes(0, 24, (420, 280), lasting=9), rate=2, options={"fps": 0.5}),
}


def write(name, folder):
    tokens = tokenizer({kind: QWEN[kind] for kind in MEDIA}, ["<|frame|>", "<|fast_start|>", "<|fast_end|>"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tokens.chat_template}))
    tokens.chat_template = None
    tokens.save_pretrained(folder)
    text = TEXT | {"vocab_size": len(tokens), "eos_token_id": tokens.eos_token_id, "head_dim": 32, "rms_norm_eps": 1e-6}
    torch.manual_seed(len(name))
    decoder = hf.Qwen3ForCausalLM(hf.Qwen3Config(**text))
    tiny.seed(decoder)
    # Sharper attention, so that a long video's rows do not average out.
    for layer in decoder.model.layers:
        layer.self_attn.q_norm.weight.data *= 2.5
    save_file(decoder.state_dict() | _encoder(name, text["hidden_size"]), folder / "model.safetensors")
    ids = {f"{kind}_token_id": tokens.vocab[f"<|{kind}_pad|>"] for kind in MEDIA}
    sizes = decoder_sizes(tokens, 4, 6, 6) | {"head_dim": 32, "bos_token_id": None, "vision_config": TOWER}
    config = published.cut(published.KEYE, sizes | ids)
    config |= {"architectures": [f"{VERSIONS[name]}ForConditionalGeneration"], "model_type": VERSIONS[name]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    return folder


def _encoder(name, out_width):
    tower, square = "visual.vision_model", (WIDTH, WIDTH)
    layers = {f"{tower}.embeddings.patch_embedding": (WIDTH, 3, 14, 14), f"{tower}.post_layernorm": (WIDTH,)}
    for at in (f"{tower}.encoder.layers.{index}" for index in range(LAYERS)):
        layers |= {f"{at}.self_attn.{part}_proj": square for part in ("q", "k", "v", "out")}
        layers |= {f"{at}.layer_norm{n}": (WIDTH,) for n in (1, 2)}
        layers |= {f"{at}.mlp.fc1": (MLP, WIDTH), f"{at}.mlp.fc2": (WIDTH, MLP)}
    layers |= {"mlp_AR.pre_norm": (WIDTH * (1 if name == "keye" else 4),), "mlp_AR.linear_1": (4 * WIDTH, 4 * WIDTH)}
    layers |= {"mlp_AR.linear_2": (out_width, 4 * WIDTH), f"{tower}.head.layernorm": (WIDTH,)}
    tensors = {
        f"{tower}.embeddings.{table}.weight": torch.randn(25, WIDTH)
        for table in ("position_embedding", "packing_position_embedding")
    }
    for layer, shape in layers.items():
        values = torch.randn(shape)
        tensors[f"{layer}.weight"] = values * 1.5 * values[0].numel() ** -0.5 if shape[1:] else 1 + values / 5
        tensors[f"{layer}.bias"] = torch.randn(shape[0]) / 5
    return tensors
