"""The mixture-of-experts decoder, which both writes text and denoises."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.moe import Experts
from triptych.models.network import Attend, Network
from triptych.runtime import kernels
from triptych.runtime.rotary import Angles, Rotary, inverse_frequencies


@dataclass(frozen=True)
class BackboneConfig:
    """The last four have a value for each layer."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: float
    eps: float
    experts: tuple[int, ...]
    chosen: tuple[int, ...]
    expert_width: tuple[int, ...]
    shared_width: tuple[int, ...]


class Attention(nn.Module):
    """`qkv_proj` has all query heads, then the keys, then the values."""

    def __init__(self, shape: BackboneConfig, index: int) -> None:
        super().__init__()
        self.index, self.heads, self.kv_heads = index, shape.num_attention_heads, shape.num_key_value_heads
        self.qkv_proj = nn.Linear(shape.hidden_size, (self.heads + 2 * self.kv_heads) * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(self.heads * shape.head_dim, shape.hidden_size, bias=False)
        self.query_layernorm, self.key_layernorm = (nn.RMSNorm(shape.head_dim, shape.eps) for _ in range(2))

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        # Unlike in other decoders, the heads are turned before they are normed.
        kernels.on(x).rotate_(qkv[:, : -self.kv_heads], angles, self.heads, None, 0.0)
        keys = qkv[:, self.heads : -self.kv_heads]
        keys.copy_(self.key_layernorm(keys))
        return self.o_proj(attend(self.index, self.query_layernorm(qkv[:, : self.heads]), qkv[:, self.heads :]))


class Mixture(nn.Module):
    """Each `gate_and_up_proj` has the gate first."""

    keeps_float32 = True  # its own parameter, which is the router's

    def __init__(self, shape: BackboneConfig, index: int) -> None:
        super().__init__()
        width, shared, self.chosen = shape.hidden_size, shape.shared_width[index], shape.chosen[index]
        self.router = nn.Parameter(torch.empty(shape.experts[index], width))
        self.experts = Experts(shape.experts[index], width, shape.expert_width[index])
        self.shared_mlp = nn.ModuleDict(
            {"gate_and_up_proj": nn.Linear(width, 2 * shared, False), "down_proj": nn.Linear(shared, width, False)}
        )

    def forward(self, x: Tensor) -> Tensor:
        logits, chosen = F.linear(x.float(), self.router).topk(self.chosen)
        shared = self.shared_mlp["down_proj"](kernels.on(x).silu_mul(self.shared_mlp["gate_and_up_proj"](x)))
        return shared + self.experts(x, chosen, logits.softmax(-1).to(x.dtype))

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        yield "gate.wg.weight", self.router.data
        for number, (gate_up, down) in enumerate(zip(self.experts.gate_up.data, self.experts.down.data, strict=True)):
            yield f"experts.{number}.gate_and_up_proj.weight", gate_up
            yield f"experts.{number}.down_proj.weight", down


class Layer(nn.Module):
    def __init__(self, shape: BackboneConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(shape.hidden_size) for _ in range(2))
        self.self_attn, self.mlp, self.eps = Attention(shape, index), Mixture(shape, index), shape.eps

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """`x` is the last block's output. It is added to `residual` in place, together with the next norm."""
        add_norm = kernels.on(x).add_rms_norm_
        x = self.self_attn(add_norm(residual, x, self.input_layernorm.weight, self.eps), angles, attend)
        return self.mlp(add_norm(residual, x, self.post_attention_layernorm.weight, self.eps))


class Backbone(Network):
    def __init__(self, shape: BackboneConfig, writes: bool) -> None:
        """Unless it `writes`, it has only the layers, and only `raw` works."""
        super().__init__(shape, shape.head_dim)
        self.layers = nn.ModuleList(Layer(shape, index) for index in range(len(shape.experts)))
        self.ln_f = nn.RMSNorm(shape.hidden_size, shape.eps)
        if not writes:
            del self.embed_tokens, self.lm_head, self.ln_f

    def rotary(self, device: torch.device) -> Rotary:
        """Positions are a token's index, its y and its x. The frequencies read the last two in turn."""
        axes = torch.tensor([1, 2] * (self.head_dim // 4), device=device)
        return Rotary(inverse_frequencies(self.config.rope_theta, self.head_dim).to(device), axes)

    def raw(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """The last layer's output, which the image head reads without the final norm."""
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, attend)
        return residual.add_(x)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        return self.ln_f(self.raw(x, angles, attend))
