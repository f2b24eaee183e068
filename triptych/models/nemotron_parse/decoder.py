"""Nemotron Parse's decoder: mBART's layers, with grouped-query attention, and with no positions or cross-attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.loader import TunedDecoderLoader
from triptych.models.network import Attend, TunedNetwork
from triptych.models.processor import Processor
from triptych.runtime import kernels
from triptych.runtime.linear import MergedLinear


class Attention(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.index = index
        self.heads = config.num_attention_heads
        self.dim = config.head_dim
        kv_width = config.num_key_value_heads * self.dim
        self.qkv = MergedLinear(width, {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}, bias=True)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.dim)
        return self.out_proj(attend(self.index, qkv[:, : self.heads], qkv[:, self.heads :]))


class Layer(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = Attention(config, index)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, width)

    def forward(self, x: Tensor, residual: Tensor, attend: Attend) -> Tensor:
        """`x` is the previous layer's output. A fused kernel adds it to `residual` in place."""
        ops = kernels.on(x)
        x = self.self_attn(ops.add_layer_norm_(residual, x, self.self_attn_layer_norm), attend)
        return self.fc2(F.gelu(self.fc1(ops.add_layer_norm_(residual, x, self.final_layer_norm))))


class PrefixMBart(TunedNetwork):
    def __init__(self, config: Any) -> None:
        super().__init__(config, config.head_dim)
        width = config.hidden_size
        self.layernorm_embedding = nn.LayerNorm(width)
        self.layer_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.extra_proj = nn.ModuleList(nn.Linear(width, width) for _ in range(config.num_extra_heads))
        self.extra_heads = nn.ModuleList(nn.Linear(width, width) for _ in range(config.num_extra_heads))
        self.has_mtp = config.num_extra_heads > 0

    @property
    def eagle3_taps(self) -> tuple[int, ...]:
        """The layers whose inputs an EAGLE-3 drafter reads, unless its own config says otherwise."""
        return 2, len(self.layers) // 2, len(self.layers) - 3

    def embed(self, token_ids: Tensor) -> Tensor:
        """Only the embeddings of text are scaled, and not those of a page."""
        return self.embed_tokens(token_ids) * self.config.embed_scale

    def forward(self, x: Tensor, angles: None, attend: Attend) -> Tensor:
        x = self.layernorm_embedding(x)
        residual = torch.zeros_like(x)
        tapped = []
        for index, layer in enumerate(self.layers):
            if index in self.taps:
                tapped.append(residual + x)
            x = layer(x, residual, attend)
        x = kernels.on(x).add_layer_norm_(residual, x, self.layer_norm)
        return torch.cat((x, *tapped), dim=1) if tapped else x

    def predict_next(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        return self.lm_head(self.extra_heads[0](hidden + self.extra_proj[0](self.embed_tokens(token_ids))))


class PrefixMBartLoader(TunedDecoderLoader[Processor]):
    prefix = "decoder."

    def build(self) -> PrefixMBart:
        return PrefixMBart(self.processor.text_config)
