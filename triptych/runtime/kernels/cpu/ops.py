"""The decoder's small operations for a CPU, compiled by Numba, so that no C compiler is needed.

A decoding step streams every weight through the caches, after which each of torch's calls costs far more than its
arithmetic. Each kernel here replaces a dozen of them. It is built for one `like`, a scalar whose type says how
elements are stored: float32, or uint16 for bfloat16. All arithmetic is in float32.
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
    keep,
    narrow,
    pointer,
    sigmoid,
    wide_vectors,
    widen,
)
from triptych.runtime.kernels.cpu.openmp import THREAD, Call, as_bits, call, from_bits, run, share
from triptych.runtime.kernels.cpu.paged_attention import attend
from triptych.runtime.kernels.torch_ops import add_layer_norm_, attend_varlen
from triptych.runtime.rotary import Angles

__all__ = ["add_layer_norm_", "add_rms_norm_", "attend", "attend_varlen", "linear", "rotate_", "silu_mul"]


@njit(inline="always")
def _norm(source: Any, target: Any, at: int, weight: Any, width: int, eps: float, like: Any) -> None:
    squares = f32(0)
    for i in range(width):
        squares += widen(source[at + i]) * widen(source[at + i])
    scale = f32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        target[at + i] = narrow(widen(source[at + i]) * scale * widen(weight[i]), like)


@cache
def _norm_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        sums, addends, width = pointer(args[1], like), pointer(args[2], like), args[5]
        for token in share(args[0]):
            for i in range(token * width, (token + 1) * width):
                sums[i] = narrow(widen(sums[i]) + widen(addends[i]), like)
            _norm(sums, pointer(args[4], like), token * width, pointer(args[3], like), width, from_bits(args[6]), like)

    return kernel


def norm_call(residual: Tensor, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Call:
    return call(_norm_kernel(x.dtype), len(x), residual, x, weight, out, x.shape[1], as_bits(eps))


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    run(norm_call(residual, x, weight, eps, out := torch.empty_like(x)))
    return out


@cache
def _silu_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        both, out, width = pointer(args[1], like), pointer(args[2], like), args[3]
        for token in share(args[0]):
            for i in range(width):
                gate, up = widen(both[2 * token * width + i]), widen(both[(2 * token + 1) * width + i])
                out[token * width + i] = narrow(widen(narrow(gate * sigmoid(gate), like)) * up, like)

    return kernel


def silu_call(gate_up: Tensor, out: Tensor) -> Call:
    return call(_silu_kernel(out.dtype), len(out), gate_up, out, out.shape[1])


def silu_mul(gate_up: Tensor) -> Tensor:
    gate_up, out = gate_up.contiguous(), gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    run(silu_call(gate_up, out))
    return out


@njit(inline="always")
def _turn(x: Any, a: int, b: int, cos: float, sin: float, like: Any) -> None:
    first, second = widen(x[a]), widen(x[b])
    x[a], x[b] = narrow(first * cos - second * sin, like), narrow(second * cos + first * sin, like)


@cache
def _rotate_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        x, turns, q_norm, k_norm = pointer(args[1], like), pointer(args[2], f32(0)), args[3], args[4]
        heads, dim, stride, q_heads, pairs, adjacent = args[5], args[6], args[7], args[8], args[9], args[10]
        for token in share(args[0]):
            for head in range(heads):
                at, turn = token * stride + head * dim, token * 2 * pairs
                if q_norm:
                    _norm(x, x, at, pointer(q_norm if head < q_heads else k_norm, like), dim, from_bits(args[11]), like)
                if adjacent:
                    for i in range(pairs):
                        _turn(x, at + 2 * i, at + 2 * i + 1, turns[turn + i], turns[turn + pairs + i], like)
                else:
                    for i in range(pairs):
                        _turn(x, at + i, at + pairs + i, turns[turn + i], turns[turn + pairs + i], like)

    return kernel


def rotate_call(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> Call:
    sizes = *qk.shape[1:], qk.stride(0), heads, angles.table.shape[2], angles.rotary.adjacent
    return call(_rotate_kernel(qk.dtype), len(qk), qk, angles.table, *norms or (0, 0), *sizes, as_bits(eps))


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    run(rotate_call(qk, angles, heads, norms, eps))


@cache
def _linear_kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        like = np.uint16(0)
        narrow_x, weight, out = pointer(args[1], like), pointer(args[2], like), pointer(args[4], like)
        rows, bias, outputs, inputs = args[0], pointer(args[3], f32(0)), args[5], args[6]
        x = np.empty(rows * inputs, f32)
        values = pointer(address(x, 0), f32(0))
        for i in range(rows * inputs):
            values[i] = widen(narrow_x[i])
        # Four outputs at a time share the loads of x. They lie far apart, so that each streams through memory.
        quarter, last = (outputs + 3) // 4, outputs - 1
        for a in share(quarter):
            b, c, d = min(a + quarter, last), min(a + 2 * quarter, last), min(a + 3 * quarter, last)
            for row in range(rows):
                first = second = third = fourth = f32(0)
                for i in range(inputs):
                    value = values[row * inputs + i]
                    first += value * widen(weight[a * inputs + i])
                    second += value * widen(weight[b * inputs + i])
                    third += value * widen(weight[c * inputs + i])
                    fourth += value * widen(weight[d * inputs + i])
                for column, total in ((a, first), (b, second), (c, third), (d, fourth)):
                    out[row * outputs + column] = narrow(total + bias[column], like)
        keep(x)

    return kernel


def linear_call(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Call:
    return call(_linear_kernel(), len(x), x, weight, bias, out, *weight.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, out = x.contiguous(), x.new_empty(len(x), len(weight))
    run(linear_call(x, weight, bias, out))
    return out
