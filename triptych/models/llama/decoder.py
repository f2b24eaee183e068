"""The Llama decoder and its variants, such as Qwen's and GLM's. It runs on a flat batch of tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.models.loader import TunedDecoderLoader
from triptych.models.network import Attend, TunedNetwork
from triptych.models.processor import Processor
from triptych.runtime import kernels
from triptych.runtime.fp8 import Fp8Rows
from triptych.runtime.linear import MergedLinear
from triptych.runtime.rotary import Angles, Layout, Rotary


@dataclass(frozen=True)
class Traits:
    """What sets a decoder apart from Llama's, and is not in its config."""

    # There is a bias on q, k and v but not on o_proj, whatever the config's attention_bias says.
    qkv_bias: bool = False
    qk_norm: bool = False
    # The outputs of attention and of the MLP are normalised before they join the residual.
    output_norms: bool = False
    # The checkpoint stores gate_proj and up_proj as one tensor.
    fused_gate_up: bool = False
    # RoPE rotates adjacent values of a head together, as in GPT-J, and not its two halves.
    adjacent_pairs: bool = False
    # How M-RoPE assigns its frequencies to time, height and width.
    layout: Layout | None = None


_TRAITS = {"llama": Traits(), "qwen2": Traits(qkv_bias=True), "qwen3": Traits(qk_norm=True)}


class Attention(nn.Module):
    def __init__(self, config: Any, traits: Traits, dim: int, index: int) -> None:
        super().__init__()
        self.index = index
        self.dim = dim
        self.eps = config.rms_norm_eps
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        bias = getattr(config, "attention_bias", False)
        widths = {"q_proj": self.heads * dim, "k_proj": self.kv_heads * dim, "v_proj": self.kv_heads * dim}
        self.qkv = MergedLinear(config.hidden_size, widths, bias or traits.qkv_bias)
        self.o_proj = nn.Linear(self.heads * dim, config.hidden_size, bias and not traits.qkv_bias)
        self.normed = traits.qk_norm
        if self.normed:
            self.q_norm = nn.RMSNorm(dim)
            self.k_norm = nn.RMSNorm(dim)

    def forward(self, x: Tensor | Fp8Rows, angles: Angles, attend: Attend) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.dim))
        norms = (self.q_norm.weight, self.k_norm.weight) if self.normed else None
        kernels.on(qkv).rotate_(qkv[:, : self.heads + self.kv_heads], angles, self.heads, norms, self.eps)
        return self.o_proj(attend(self.index, qkv[:, : self.heads], qkv[:, self.heads :]))


class MLP(nn.Module):
    def __init__(self, config: Any, width: int, fused_gate_up: bool = False) -> None:
        super().__init__()
        bias = getattr(config, "mlp_bias", False)
        parts = {"gate_up_proj": 2 * width} if fused_gate_up else {"gate_proj": width, "up_proj": width}
        self.gate_up = MergedLinear(config.hidden_size, parts, bias)
        self.down_proj = nn.Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor | Fp8Rows) -> Tensor:
        gate_up = self.gate_up(x)
        return self.down_proj(kernels.before(self.down_proj, gate_up).silu_mul(gate_up))


class Layer(nn.Module):
    def __init__(self, config: Any, traits: Traits, dim: int, index: int) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.output_norms = traits.output_norms
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = Attention(config, traits, dim, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.mlp: nn.Module = MLP(config, config.intermediate_size, traits.fused_gate_up)
        if self.output_norms:
            self.post_self_attn_layernorm = nn.RMSNorm(config.hidden_size, self.eps)
            self.post_mlp_layernorm = nn.RMSNorm(config.hidden_size, self.eps)

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, attend: Attend, *mlp_inputs: Tensor) -> Tensor:
        """`x` is the previous layer's output. One fused kernel adds it to `residual` in place, and normalises."""
        add_norm = kernels.before(self.self_attn.qkv, x).add_rms_norm_
        x = self.self_attn(add_norm(residual, x, self.input_layernorm.weight, self.eps), angles, attend)
        if self.output_norms:
            x = self.post_self_attn_layernorm(x)
        add_norm = kernels.before(getattr(self.mlp, "gate_up", None), x).add_rms_norm_
        x = self.mlp(add_norm(residual, x, self.post_attention_layernorm.weight, self.eps), *mlp_inputs)
        return self.post_mlp_layernorm(x) if self.output_norms else x


class Llama(TunedNetwork):
    def __init__(self, config: Any, traits: Traits | None = None) -> None:
        if not traits and config.model_type not in _TRAITS:
            raise LoadError(f"the decoder type '{config.model_type}' is not supported")
        if config.hidden_act != "silu":
            raise LoadError(f"hidden_act '{config.hidden_act}' is not supported; silu is")
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            raise LoadError("sliding-window attention is not supported")
        super().__init__(config, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
        self.traits = traits or _TRAITS[config.model_type]
        self.layers = nn.ModuleList(
            Layer(config, self.traits, self.head_dim, index) for index in range(config.num_hidden_layers)
        )
        self.norm = nn.RMSNorm(config.hidden_size)

    def rotary(self, device: torch.device) -> Rotary:
        return Rotary.of(self.config, self.head_dim, device, self.traits.layout, self.traits.adjacent_pairs)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """`x` may carry Qwen3-VL's DeepStack features as further columns, which are added after the first layers."""
        x, *deepstack = x.split(self.config.hidden_size, dim=1)
        x = x.contiguous()
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, attend)
            if deepstack:
                x = x + deepstack.pop(0)
        return kernels.on(x).add_rms_norm_(residual, x, self.norm.weight, self.config.rms_norm_eps)


class LlamaLoader(TunedDecoderLoader[Processor]):
    def build(self) -> Llama:
        return Llama(self.processor.text_config)
