"""The layers of Qwen3.5's decoder."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from triptych.models.llama.decoder import MLP
from triptych.models.moe import SoftmaxRouter, SparseMoe
from triptych.models.network import StepInputs
from triptych.runtime import kernels
from triptych.runtime.delta_net import DeltaNetSpec
from triptych.runtime.linear import MergedLinear
from triptych.runtime.rotary import Angles


class ZeroCenteredNorm(nn.Module):
    """An RMS norm that scales by 1 + weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width))

    @cached_property
    def scale(self) -> Tensor:
        """Only the GPU's kernels take a weight that is more precise than their input."""
        return self.weight.float() + 1 if self.weight.is_cuda else self.weight + 1

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, it adds `x` to that in place, and normalises the sum."""
        if residual is None:
            residual = torch.zeros_like(x)
        return kernels.on(x).add_rms_norm_(residual, x, self.scale, self.eps)


class GatedAttention(nn.Module):
    """Attention whose output is scaled by a sigmoid. In `q_proj`, each head's query is followed by its gate."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.index = index
        self.dim = config.head_dim
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        kv_width = self.kv_heads * self.dim
        widths = {"q_proj": 2 * self.heads * self.dim, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv = MergedLinear(config.hidden_size, widths, config.attention_bias)
        self.o_proj = nn.Linear(self.heads * self.dim, config.hidden_size, config.attention_bias)
        self.q_norm = ZeroCenteredNorm(self.dim, config.rms_norm_eps)
        self.k_norm = ZeroCenteredNorm(self.dim, config.rms_norm_eps)

    def forward(self, x: Tensor, angles: Angles, inputs: StepInputs) -> Tensor:
        queries, kv, gates = self.project(x, angles)
        return self.o_proj(inputs.attend(self.index, queries, kv) * gates.sigmoid().flatten(1))

    def project(self, x: Tensor, angles: Angles) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, the keys and values, and the gates."""
        gated, kv = self.qkv(x).view(len(x), -1, self.dim).tensor_split([2 * self.heads], dim=1)
        qkv = torch.cat((gated[:, ::2], kv), dim=1)
        norms = self.q_norm.scale, self.k_norm.scale
        kernels.on(x).rotate_(qkv[:, : self.heads + self.kv_heads], angles, self.heads, norms, self.q_norm.eps)
        return qkv[:, : self.heads], qkv[:, self.heads :], gated[:, 1::2]


class Float32Norm(nn.RMSNorm):
    keeps_float32 = True


class GatedDeltaNet(nn.Module):
    # The decay's parameters, which this module holds directly, stay in float32.
    keeps_float32 = True

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.index = index
        self.config = config
        heads = config.linear_num_value_heads
        value_width = heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + value_width
        self.qkvz = MergedLinear(config.hidden_size, {"in_proj_qkv": channels, "in_proj_z": value_width}, bias=False)
        # FP8 checkpoints leave these two unquantised, so they cannot join the matmul above.
        self.ba = MergedLinear(config.hidden_size, {"in_proj_b": heads, "in_proj_a": heads}, bias=False)
        self.conv1d = nn.Conv1d(channels, channels, config.linear_conv_kernel_dim, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = Float32Norm(config.linear_value_head_dim)
        self.out_proj = nn.Linear(value_width, config.hidden_size, bias=False)

    @property
    def spec(self) -> DeltaNetSpec:
        return DeltaNetSpec(
            key_heads=self.config.linear_num_key_heads,
            value_heads=self.config.linear_num_value_heads,
            key_dim=self.config.linear_key_head_dim,
            value_dim=self.config.linear_value_head_dim,
            conv_weight=self.conv1d.weight.data[:, 0],
            a_log=self.A_log.data,
            dt_bias=self.dt_bias.data,
            norm_weight=self.norm.weight.data,
            eps=self.config.rms_norm_eps,
        )

    def forward(self, x: Tensor, angles: Angles, inputs: StepInputs) -> Tensor:
        assert inputs.recur
        return self.out_proj(inputs.recur(self.index, self.qkvz(x), self.ba(x)))


class Layer(nn.Module):
    """`index` counts the earlier layers of the same `kind`."""

    def __init__(self, config: Any, kind: str, index: int) -> None:
        super().__init__()
        self.is_recurrent = kind == "linear_attention"
        self.input_layernorm = ZeroCenteredNorm(config.hidden_size, config.rms_norm_eps)
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, index)
        else:
            self.self_attn = GatedAttention(config, index)
        self.post_attention_layernorm = ZeroCenteredNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = _mlp(config)

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, inputs: StepInputs) -> Tensor:
        """`x` is the previous layer's output, which is added to `residual` in place."""
        mixer = self.linear_attn if self.is_recurrent else self.self_attn
        x = mixer(self.input_layernorm(x, residual), angles, inputs)
        return self.mlp(self.post_attention_layernorm(x, residual))


def _mlp(config: Any) -> nn.Module:
    if config.model_type != "qwen3_5_moe_text":
        return MLP(config, config.intermediate_size)
    router = SoftmaxRouter(config.num_experts, config.hidden_size, config.num_experts_per_tok)
    shared_expert = MLP(config, config.shared_expert_intermediate_size)
    return SparseMoe(router, config.moe_intermediate_size, shared_expert, gate_shared=True)
