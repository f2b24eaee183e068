"""The mixture-of-experts decoder, which both generates text and denoises."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.moe import Experts
from triptych.models.network import Attend, TunedNetwork
from triptych.runtime import kernels
from triptych.runtime.rotary import Angles, Rotary, inverse_frequencies


@dataclass(frozen=True)
class BackboneConfig:
    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float
    # The rest have a value for each layer.
    num_experts: tuple[int, ...]
    top_k: tuple[int, ...]
    expert_width: tuple[int, ...]
    shared_width: tuple[int, ...]


class Attention(nn.Module):
    """`qkv_proj` has all query heads, then the keys, then the values."""

    def __init__(self, config: BackboneConfig, index: int) -> None:
        super().__init__()
        self.layer_index = index
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.qkv_proj = nn.Linear(config.hidden_size, (self.heads + 2 * self.kv_heads) * config.head_dim, bias=False)
        self.o_proj = nn.Linear(self.heads * config.head_dim, config.hidden_size, bias=False)
        self.query_layernorm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.key_layernorm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        # Unlike in other decoders, RoPE comes before the QK norm.
        kernels.on(x).rotate_(qkv[:, : -self.kv_heads], angles, self.heads, None, 0.0)
        keys = qkv[:, self.heads : -self.kv_heads]
        keys.copy_(self.key_layernorm(keys))
        queries = self.query_layernorm(qkv[:, : self.heads])
        return self.o_proj(attend(self.layer_index, queries, qkv[:, self.heads :]))


class SparseMoeBlock(nn.Module):
    """Each `gate_and_up_proj` has the gate first."""

    keeps_float32 = True  # This applies to its one direct parameter, the router's weight.

    def __init__(self, config: BackboneConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        shared = config.shared_width[index]
        self.top_k = config.top_k[index]
        self.router = nn.Parameter(torch.empty(config.num_experts[index], width))
        self.experts = Experts(config.num_experts[index], width, config.expert_width[index])
        self.shared_mlp = nn.ModuleDict(
            {"gate_and_up_proj": nn.Linear(width, 2 * shared, False), "down_proj": nn.Linear(shared, width, False)}
        )

    def forward(self, x: Tensor) -> Tensor:
        logits, expert_ids = F.linear(x.float(), self.router).topk(self.top_k)
        shared = self.shared_mlp["down_proj"](kernels.on(x).silu_mul(self.shared_mlp["gate_and_up_proj"](x)))
        return shared + self.experts(x, expert_ids, logits.softmax(-1).to(x.dtype))

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        yield "gate.wg.weight", self.router.data
        for number, (gate_up, down) in enumerate(zip(self.experts.gate_up.data, self.experts.down.data, strict=True)):
            yield f"experts.{number}.gate_and_up_proj.weight", gate_up
            yield f"experts.{number}.down_proj.weight", down


class DecoderLayer(nn.Module):
    def __init__(self, config: BackboneConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = Attention(config, index)
        self.mlp = SparseMoeBlock(config, index)
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """`x` is the previous block's output. One fused kernel adds it to `residual` in place, and norms the sum."""
        add_norm = kernels.on(x).add_rms_norm_
        x = self.self_attn(add_norm(residual, x, self.input_layernorm.weight, self.eps), angles, attend)
        return self.mlp(add_norm(residual, x, self.post_attention_layernorm.weight, self.eps))


class Backbone(TunedNetwork):
    def __init__(self, config: BackboneConfig, generates_text: bool) -> None:
        """Without `generates_text` it has only the layers, and only `forward_layers` works."""
        super().__init__(config, config.head_dim)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(len(config.num_experts)))
        self.ln_f = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        if not generates_text:
            del self.embed_tokens, self.lm_head, self.ln_f

    def rotary(self, device: torch.device) -> Rotary:
        """Positions are a token's index, its y and its x. The frequencies alternate between y and x."""
        axes = torch.tensor([1, 2] * (self.head_dim // 4), device=device)
        return Rotary(inverse_frequencies(self.config.rope_theta, self.head_dim).to(device), axes)

    def forward_layers(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """The last layer's output, which the image head reads without the final norm."""
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, attend)
        return residual.add_(x)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        return self.ln_f(self.forward_layers(x, angles, attend))
