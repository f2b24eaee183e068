"""The Llama decoder, with Qwen2's biases and Qwen3's query and key norms, over a flat batch of tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from triptych import kernels
from triptych.errors import LoadError
from triptych.models.linear import Stacked
from triptych.models.network import Attend, Network
from triptych.models.rotary import Rotary


class Attention(nn.Module):
    def __init__(self, config: Any, dim: int, index: int) -> None:
        super().__init__()
        self.index, self.dim, self.eps = index, dim, config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        bias = getattr(config, "attention_bias", False)
        widths = {"q_proj": self.heads * dim, "k_proj": self.kv_heads * dim, "v_proj": self.kv_heads * dim}
        self.qkv = Stacked(config.hidden_size, widths, bias or config.model_type == "qwen2")
        self.o_proj = nn.Linear(self.heads * dim, config.hidden_size, bias)
        self.normed = config.model_type == "qwen3"
        if self.normed:
            self.q_norm, self.k_norm = nn.RMSNorm(dim), nn.RMSNorm(dim)

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.dim)
        norms = (self.q_norm.weight, self.k_norm.weight) if self.normed else None
        kernels.on(x).rotate_(qkv[:, : self.heads + self.kv_heads], angles, self.heads, norms, self.eps)
        return self.o_proj(attend(self.index, qkv[:, : self.heads], qkv[:, self.heads :]))


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, bias = config.intermediate_size, getattr(config, "mlp_bias", False)
        self.gate_up = Stacked(config.hidden_size, {"gate_proj": width, "up_proj": width}, bias)
        self.down_proj = nn.Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(kernels.on(x).silu_mul(self.gate_up(x)))


class Layer(nn.Module):
    def __init__(self, config: Any, dim: int, index: int) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = Attention(config, dim, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, residual: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        """`x` is the last block's output. It is added to `residual` in place, together with the next norm."""
        add_norm = kernels.on(x).add_rms_norm_
        x = self.self_attn(add_norm(residual, x, self.input_layernorm.weight, self.eps), angles, attend)
        return self.mlp(add_norm(residual, x, self.post_attention_layernorm.weight, self.eps))


class Llama(Network):
    def __init__(self, config: Any) -> None:
        if config.model_type not in ("llama", "qwen2", "qwen3"):
            raise LoadError(f"the decoder type '{config.model_type}' is not supported")
        if config.hidden_act != "silu":
            raise LoadError(f"hidden_act '{config.hidden_act}' is not supported; silu is")
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            raise LoadError("sliding-window attention is not supported")
        super().__init__(config, getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
        self.layers = nn.ModuleList(Layer(config, self.head_dim, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size)

    def rotary(self, device: torch.device) -> Rotary:
        return Rotary(self.config, self.head_dim, device)

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, attend)
        return kernels.on(x).add_rms_norm_(residual, x, self.norm.weight, self.config.rms_norm_eps)
