"""The operations of `torch_ops` for a CPU. Tensors are float32 or bfloat16, and all arithmetic is in float32.

A decoding step streams every weight through the CPU's caches, after which each call into torch costs far more than
its arithmetic. Each kernel here replaces a dozen such calls. The `*_call` functions prepare a call for a `Program`.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.runtime.kernels.cpu.intrinsics import (
    LIKE,
    OPTIONS,
    address,
    f32,
    from_f32,
    keep_alive,
    pointer,
    sigmoid,
    to_f32,
    wide_vectors,
)
from triptych.runtime.kernels.cpu.openmp import KERNEL_SIGNATURE, Call, as_bits, call, from_bits, run, thread_range
from triptych.runtime.kernels.cpu.paged_attention import attend_paged
from triptych.runtime.kernels.torch_ops import add_layer_norm_, attend_varlen
from triptych.runtime.rotary import Angles

__all__ = ["add_layer_norm_", "add_rms_norm_", "attend_paged", "attend_varlen", "linear", "rotate_", "silu_mul"]


@njit(inline="always")
def _rms_norm(source: Any, target: Any, at: int, weight: Any, width: int, eps: float, like: Any) -> None:
    squares = f32(0)
    for i in range(width):
        squares += to_f32(source[at + i]) * to_f32(source[at + i])
    scale = f32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        target[at + i] = from_f32(to_f32(source[at + i]) * scale * to_f32(weight[i]), like)


@cache
def _norm_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        sums = pointer(args[1], like)
        addends = pointer(args[2], like)
        width = args[5]
        for token in thread_range(args[0]):
            for i in range(token * width, (token + 1) * width):
                sums[i] = from_f32(to_f32(sums[i]) + to_f32(addends[i]), like)
            _rms_norm(
                sums, pointer(args[4], like), token * width, pointer(args[3], like), width, from_bits(args[6]), like
            )

    return kernel


def norm_call(residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Call:
    return call(_norm_kernel(x.dtype), len(x), residual, x, weight, out, x.shape[1], as_bits(eps))


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    run(norm_call(residual, x, weight, eps, out))
    return out


@cache
def _silu_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        gate_up = pointer(args[1], like)
        out = pointer(args[2], like)
        width = args[3]
        for token in thread_range(args[0]):
            for i in range(width):
                gate = to_f32(gate_up[2 * token * width + i])
                up = to_f32(gate_up[(2 * token + 1) * width + i])
                out[token * width + i] = from_f32(to_f32(from_f32(gate * sigmoid(gate), like)) * up, like)

    return kernel


def silu_call(gate_up: Tensor, out: Tensor) -> Call:
    return call(_silu_kernel(out.dtype), len(out), gate_up, out, out.shape[1])


def silu_mul(gate_up: Tensor) -> Tensor:
    gate_up = gate_up.contiguous()
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    run(silu_call(gate_up, out))
    return out


@njit(inline="always")
def _rotate_pair(x: Any, a: int, b: int, cos: float, sin: float, like: Any) -> None:
    first = to_f32(x[a])
    second = to_f32(x[b])
    x[a] = from_f32(first * cos - second * sin, like)
    x[b] = from_f32(second * cos + first * sin, like)


@cache
def _rotate_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        x = pointer(args[1], like)
        cos_sin = pointer(args[2], f32(0))
        q_norm = args[3]
        k_norm = args[4]
        heads = args[5]
        dim = args[6]
        stride = args[7]
        q_heads = args[8]
        pairs = args[9]
        adjacent = args[10]
        for token in thread_range(args[0]):
            for head in range(heads):
                at = token * stride + head * dim
                cos_at = token * 2 * pairs
                if q_norm:
                    _rms_norm(
                        x, x, at, pointer(q_norm if head < q_heads else k_norm, like), dim, from_bits(args[11]), like
                    )
                if adjacent:
                    for i in range(pairs):
                        _rotate_pair(
                            x, at + 2 * i, at + 2 * i + 1, cos_sin[cos_at + i], cos_sin[cos_at + pairs + i], like
                        )
                else:
                    for i in range(pairs):
                        _rotate_pair(x, at + i, at + pairs + i, cos_sin[cos_at + i], cos_sin[cos_at + pairs + i], like)

    return kernel


def rotate_call(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> Call:
    sizes = *qk.shape[1:], qk.stride(0), heads, angles.table.shape[2], angles.rotary.adjacent
    norm_weights = norms or (0, 0)
    return call(_rotate_kernel(qk.dtype), len(qk), qk, angles.table, *norm_weights, *sizes, as_bits(eps))


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    run(rotate_call(qk, angles, heads, norms, eps))


@cache
def _linear_kernel() -> Any:
    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        like = np.uint16(0)
        x_bfloat16 = pointer(args[1], like)
        weight = pointer(args[2], like)
        out = pointer(args[4], like)
        rows = args[0]
        bias = pointer(args[3], f32(0))
        outputs = args[5]
        inputs = args[6]
        x = np.empty(rows * inputs, f32)
        values = pointer(address(x, 0), f32(0))
        for i in range(rows * inputs):
            values[i] = to_f32(x_bfloat16[i])
        # Four outputs at a time share the loads of x. They lie far apart, so that each streams through memory.
        quarter = (outputs + 3) // 4
        last = outputs - 1
        for a in thread_range(quarter):
            b = min(a + quarter, last)
            c = min(a + 2 * quarter, last)
            d = min(a + 3 * quarter, last)
            for row in range(rows):
                first = second = third = fourth = f32(0)
                for i in range(inputs):
                    value = values[row * inputs + i]
                    first += value * to_f32(weight[a * inputs + i])
                    second += value * to_f32(weight[b * inputs + i])
                    third += value * to_f32(weight[c * inputs + i])
                    fourth += value * to_f32(weight[d * inputs + i])
                for column, total in ((a, first), (b, second), (c, third), (d, fourth)):
                    out[row * outputs + column] = from_f32(total + bias[column], like)
        keep_alive(x)

    return kernel


def linear_call(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Call:
    return call(_linear_kernel(), len(x), x, weight, bias, out, *weight.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(len(x), len(weight))
    run(linear_call(x, weight, bias, out))
    return out
