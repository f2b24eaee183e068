"""HunyuanImage-3's backbone as transformers' `hunyuan_v1_moe` layers, which recompute the whole sequence each time."""

import torch
from safetensors.torch import load_file
from transformers import HunYuanMoEV1Config
from transformers.models.hunyuan_v1_moe.modeling_hunyuan_v1_moe import HunYuanMoEV1DecoderLayer

from tests.tiny_hunyuan import EXPERTS, HEAD, HEADS, INNER, KV_HEADS, LAYERS, WIDTH


class Dense:
    def __init__(self, folder):
        self.stored = load_file(folder / "model.safetensors")
        sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "head_dim": HEAD, "num_experts": EXPERTS}
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        config = HunYuanMoEV1Config(**sizes, **heads, moe_topk=2, rms_norm_eps=1e-5, attn_implementation="sdpa")
        self.layers = [HunYuanMoEV1DecoderLayer(config, index).requires_grad_(False) for index in range(LAYERS)]
        for index, layer in enumerate(self.layers):
            layer.load_state_dict(self._converted(f"model.layers.{index}."))

    def _converted(self, prefix):
        own = {name.removeprefix(prefix): tensor for name, tensor in self.stored.items() if name.startswith(prefix)}
        groups = own.pop("self_attn.qkv_proj.weight").view(KV_HEADS, -1, HEAD, WIDTH)
        for name, part in zip("qkv", groups.split([HEADS // KV_HEADS, 1, 1], dim=1), strict=True):
            own[f"self_attn.{name}_proj.weight"] = part.reshape(-1, WIDTH)
        up, gate = own.pop("mlp.shared_mlp.gate_and_up_proj.weight").chunk(2)
        own |= {"mlp.shared_mlp.up_proj.weight": up, "mlp.shared_mlp.gate_proj.weight": gate}
        first, second = (
            torch.stack([own.pop(f"mlp.experts.{number}.{name}.weight") for number in range(EXPERTS)])
            for name in ("gate_and_up_proj", "down_proj")
        )
        return own | {"mlp.experts.gate_up_proj": first.roll(INNER, dims=1), "mlp.experts.down_proj": second}

    def embed(self, tokens):
        return self.stored["model.wte.weight"][torch.as_tensor(tokens).long()]

    def __call__(self, x, positions, whole):
        """`positions` is [tokens, 2], and `whole` has the starts and stops of spans with full attention."""
        mask = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        for start, stop in whole:
            mask[start:stop, start:stop] = True
        angles = torch.as_tensor(positions).repeat(1, HEAD // 4) * 10_000 ** (-torch.arange(0, HEAD, 2) / HEAD)
        turns, x = (angles.cos().repeat(1, 2)[None], angles.sin().repeat(1, 2)[None]), x[None]
        for layer in self.layers:
            x = layer(x, attention_mask=mask[None, None], position_embeddings=turns)
        return x[0]

    def logits(self, x, positions=None, whole=()):
        """For the next token. Tokens after `positions` are text."""
        places = torch.arange(len(x))[:, None].repeat(1, 2)
        if positions is not None:
            places[: len(positions)] = torch.as_tensor(positions)
        last = torch.rms_norm(self(x, places, whole)[-1], (WIDTH,), self.stored["model.ln_f.weight"], 1e-5)
        return self.stored["lm_head.weight"] @ last
