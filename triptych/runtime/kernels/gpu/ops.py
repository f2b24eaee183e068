"""The operations of `torch_ops`, each as one kernel that computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from triptych.runtime.kernels.gpu import varlen_attention
from triptych.runtime.kernels.gpu.rotary import rotate_
from triptych.runtime.kernels.hopper import attention as hopper
from triptych.runtime.varlen import Lengths

__all__ = ["add_layer_norm_", "add_rms_norm_", "attend_varlen", "rotate_", "silu_mul"]


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> Tensor:
    if isinstance(lengths, Tensor):
        return hopper.attend_spans(q, k, v, lengths)
    if hopper.supports_varlen(q, k, v, lengths):
        return hopper.attend_varlen(q, k, v, lengths)
    return varlen_attention.attend_varlen(q, k, v, lengths)


@triton.jit
def _add_residual(residual: tl.tensor, x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    total = tl.load(residual, inside, 0.0).to(tl.float32) + tl.load(x, inside, 0.0).to(tl.float32)
    tl.store(residual, total, inside)
    return total


@triton.jit
def added_rms_norm(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`residual` and `x` point to one row each. The result is zero past its end."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = _add_residual(residual + column, x + column, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    return total * scale * tl.load(weight + column, inside, 0.0).to(tl.float32)


@triton.jit
def _add_rms_norm(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    normed = added_rms_norm(residual + start, x + start, weight, eps, WIDTH, BLOCK)
    tl.store(out + start + column, normed, column < WIDTH)


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    _add_rms_norm[(tokens,)](residual, x, weight, out, eps, width, triton.next_power_of_2(width), num_warps=8)
    return out


@triton.jit
def added_layer_norm(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`residual` and `x` point to one row each. The result is zero past its end."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    total = _add_residual(residual + column, x + column, inside)
    centred = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    return normed * tl.load(weight + column, inside, 0.0) + tl.load(bias + column, inside, 0.0)


@triton.jit
def _add_layer_norm(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    start = tl.program_id(0).to(tl.int64) * WIDTH
    normed = added_layer_norm(residual + start, x + start, weight, bias, eps, WIDTH, BLOCK)
    tl.store(out + start + column, normed, column < WIDTH)


def add_layer_norm_(residual: Tensor, x: Tensor, norm: nn.LayerNorm) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    _add_layer_norm[(tokens,)](residual, x, norm.weight, norm.bias, out, norm.eps, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_mul[(tokens, triton.cdiv(width, 1024))](gate_up, out, width, 1024)
    return out
