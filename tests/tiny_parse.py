"""A small seeded Nemotron Parse checkpoint in the published layout, and its decoder on transformers' mBART layers."""

import zlib
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import MBartConfig, PreTrainedTokenizerFast, RepetitionPenaltyLogitsProcessor
from transformers.models.mbart.modeling_mbart import MBartDecoderLayer

from benchmarks.parse_model import write_config

WIDTH, HEADS, KV_HEADS, LAYERS, FFN, VOCABULARY = 128, 4, 2, 4, 96, 480
TOWER, TABLE = 384, 8
# (height, width) of the content: off the grid both ways, on it, and one patch high.
SIZES = [(70, 100), (128, 64), (9, 33)]
TASK = [2, 0, 3, 4, 5, 6]


def shapes():
    def linear(name, out, into):
        return {f"{name}.weight": (out, into), f"{name}.bias": (out,)}

    def norm(name, width):
        return {f"{name}.weight": (width,), f"{name}.bias": (width,)}

    radio = "encoder.model_encoder.radio_model.model"
    found = {
        f"{radio}.patch_generator.embedder.weight": (TOWER, 768),
        f"{radio}.patch_generator.pos_embed": (1, TABLE**2, TOWER),
        f"{radio}.patch_generator.cls_token.token": (10, TOWER),
        "encoder.model_encoder.radio_model.input_conditioner.norm_mean": (3, 1, 1),
        "encoder.model_encoder.radio_model.summary_idxs": (2,),
        "encoder.conv1.weight": (WIDTH, TOWER, 1),
        "encoder.conv1.bias": (WIDTH,),
        "encoder.conv2.weight": (WIDTH, WIDTH, 1, 4),
        "decoder.embed_tokens.weight": (VOCABULARY, WIDTH),
    }
    for block in (f"{radio}.blocks.{n}" for n in range(12)):
        found |= norm(f"{block}.norm1", TOWER) | norm(f"{block}.norm2", TOWER)
        found |= linear(f"{block}.attn.qkv", 3 * TOWER, TOWER) | linear(f"{block}.attn.proj", TOWER, TOWER)
        found |= linear(f"{block}.mlp.fc1", 4 * TOWER, TOWER) | linear(f"{block}.mlp.fc2", TOWER, 4 * TOWER)
    found |= linear("encoder.sum_proj", WIDTH, 2 * TOWER)
    for name in (*(f"encoder.layer_norm{n}" for n in "123"), "decoder.layernorm_embedding", "decoder.layer_norm"):
        found |= norm(name, WIDTH)
    found |= linear("decoder.extra_proj.0", WIDTH, WIDTH) | linear("decoder.extra_heads.0", WIDTH, WIDTH)
    for layer in (f"decoder.layers.{n}" for n in range(LAYERS)):
        found |= norm(f"{layer}.self_attn_layer_norm", WIDTH) | norm(f"{layer}.final_layer_norm", WIDTH)
        found |= linear(f"{layer}.fc1", FFN, WIDTH) | linear(f"{layer}.fc2", WIDTH, FFN)
        for name, out in (("q", WIDTH), ("k", WIDTH // 2), ("v", WIDTH // 2), ("out", WIDTH)):
            found |= linear(f"{layer}.self_attn.{name}_proj", out, WIDTH)
    return found


def seeded(name, shape):
    """From numpy's legacy generator, whose stream never changes, so that the golden file stays true."""
    values = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()
    if name.endswith(("pos_embed", ".token")):
        return values
    if name == "decoder.layer_norm.weight":
        return values  # With a tied head and a positive norm, the model would only repeat its input.
    if len(shape) == 1:
        return values * 0.2 + name.endswith("weight")
    return values * (1.5 if name.startswith("decoder.") else 1) * values[0].numel() ** -0.5


def write(folder):
    decoder = {"vocab_size": VOCABULARY, "d_model": WIDTH, "decoder_layers": LAYERS, "decoder_ffn_dim": FFN}
    decoder |= {"decoder_attention_heads": HEADS, "self_attention_kv_heads": KV_HEADS}
    write_config(folder, decoder, "vit_small_patch16_224", (16 * TABLE, 128), 1024)
    save_file({name: seeded(name, shape) for name, shape in shapes().items()}, folder / "model.safetensors")
    return folder


def pixels(size):
    return np.random.RandomState(size[0]).randint(256, size=(*size, 3)).astype(np.uint8)


@cache
def reference(folder):
    tensors = {k.removeprefix("decoder."): v for k, v in load_file(folder / "model.safetensors").items() if k[0] == "d"}
    config = MBartConfig(d_model=WIDTH, decoder_attention_heads=HEADS, decoder_ffn_dim=FFN, attn_implementation="eager")
    layers = [MBartDecoderLayer(config, layer_idx=n).eval().requires_grad_(False) for n in range(LAYERS)]
    for n, layer in enumerate(layers):
        own = {k.removeprefix(f"layers.{n}."): v for k, v in tensors.items() if k.startswith(f"layers.{n}.")}
        for name in [name for name in own if ".k_proj" in name or ".v_proj" in name]:
            own[name] = own[name].unflatten(0, (KV_HEADS, -1)).repeat_interleave(HEADS // KV_HEADS, 0).flatten(0, 1)
        assert all("encoder_attn" in name for name in layer.load_state_dict(own, strict=False).missing_keys)
    return tensors, layers


def states(folder, page, tokens):
    """The input of each layer, and then the final normed state, for the page's rows followed by `tokens`."""
    tensors, layers = reference(folder)

    def norm(x, name):
        return F.layer_norm(x, (WIDTH,), tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    found = [norm(torch.cat((page, tensors["embed_tokens.weight"][tokens] * WIDTH**0.5)), "layernorm_embedding")]
    mask = torch.full((len(found[0]),) * 2, -torch.inf).triu(1)[None, None]
    for layer in layers:
        found.append(layer(found[-1][None], attention_mask=mask)[0].reshape(-1, WIDTH))
    return [*found[:-1], norm(found[-1], "layer_norm")]


def greedy(folder, page, count):
    """The text of `count` tokens, with the published repetition penalty, and with no end token."""
    tokens, table = list(TASK), reference(folder)[0]["embed_tokens.weight"]
    for _ in range(count):
        logits = states(folder, page, tokens)[-1][-1:] @ table.T
        tokens.append(RepetitionPenaltyLogitsProcessor(1.1)(torch.tensor([[1, *tokens]]), logits).argmax().item())
    return PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer.decode(tokens[len(TASK) :], False)
