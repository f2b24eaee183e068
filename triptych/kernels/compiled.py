"""The decoder's small operations for a CPU, compiled by Numba, so that no C compiler is needed.

A decoding step streams every weight through the caches, after which each of torch's calls costs far more than its
arithmetic. Each kernel here replaces a dozen of them. They take addresses, and `like`, a scalar whose type says how
elements are stored: float32, or uint16 for bfloat16. All arithmetic is in float32.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.kernels.compiled_attention import attend, attend_few
from triptych.kernels.intrinsics import (
    LIKE,
    OPTIONS,
    THREAD,
    f32,
    in_parallel,
    narrow,
    pointer,
    share,
    widen,
)
from triptych.kernels.plain import silu_mul
from triptych.models.rotary import Angles

__all__ = ["add_rms_norm_", "attend", "attend_few", "linear", "rotate_", "silu_mul"]


@njit(inline="always")
def _norm(source: Any, target: Any, at: int, weight: Any, width: int, eps: float, like: Any) -> None:
    squares = f32(0)
    for i in range(width):
        squares += widen(source[at + i]) * widen(source[at + i])
    scale = f32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        target[at + i] = narrow(widen(source[at + i]) * scale * widen(weight[i]), like)


@njit(**OPTIONS)
def _add_rms_norm(residual: Any, x: Any, weight: Any, out: Any, tokens: int, width: int, eps: float, like: Any) -> None:
    sums, addends = pointer(residual, like), pointer(x, like)
    for at in range(0, tokens * width, width):
        for i in range(at, at + width):
            sums[i] = narrow(widen(sums[i]) + widen(addends[i]), like)
        _norm(sums, pointer(out, like), at, pointer(weight, like), width, eps, like)


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _add_rms_norm(residual.data_ptr(), x.data_ptr(), weight.data_ptr(), out.data_ptr(), *x.shape, eps, LIKE[x.dtype])
    return out


@njit(inline="always")
def _turn(x: Any, a: int, b: int, cos: float, sin: float, like: Any) -> None:
    first, second = widen(x[a]), widen(x[b])
    x[a], x[b] = narrow(first * cos - second * sin, like), narrow(second * cos + first * sin, like)


@njit(**OPTIONS)
def _rotate(
    qk: Any, angles: Any, q_norm: Any, k_norm: Any,
    tokens: int, heads: int, dim: int, stride: int, q_heads: int, pairs: int, adjacent: bool, eps: float, like: Any,
) -> None:  # fmt: skip
    x, turns = pointer(qk, like), pointer(angles, f32(0))
    for token in range(tokens):
        for head in range(heads):
            at, turn = token * stride + head * dim, token * 2 * pairs
            if q_norm:
                _norm(x, x, at, pointer(q_norm if head < q_heads else k_norm, like), dim, eps, like)
            if adjacent:
                for i in range(pairs):
                    _turn(x, at + 2 * i, at + 2 * i + 1, turns[turn + i], turns[turn + pairs + i], like)
            else:
                for i in range(pairs):
                    _turn(x, at + i, at + pairs + i, turns[turn + i], turns[turn + pairs + i], like)


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    q_norm, k_norm = (norms[0].data_ptr(), norms[1].data_ptr()) if norms else (0, 0)
    _rotate(
        qk.data_ptr(), angles.table.data_ptr(), q_norm, k_norm,
        *qk.shape, qk.stride(0), heads, angles.table.shape[2], angles.rotary.adjacent, eps, LIKE[qk.dtype],
    )  # fmt: skip


@cache
def _linear_kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        x, weight, out = pointer(args[0], f32(0)), pointer(args[1], np.uint16(0)), pointer(args[2], f32(0))
        rows, outputs, inputs = args[3], args[4], args[5]
        # Four outputs at a time share the loads of x. They lie far apart, so that each streams through memory.
        quarter = (outputs + 3) // 4
        for a in share(quarter):
            b, c, d = (
                min(a + quarter, outputs - 1),
                min(a + 2 * quarter, outputs - 1),
                min(a + 3 * quarter, outputs - 1),
            )
            for row in range(rows):
                first = second = third = fourth = f32(0)
                for i in range(inputs):
                    value = x[row * inputs + i]
                    first += value * widen(weight[a * inputs + i])
                    second += value * widen(weight[b * inputs + i])
                    third += value * widen(weight[c * inputs + i])
                    fourth += value * widen(weight[d * inputs + i])
                at = row * outputs
                out[at + a], out[at + b], out[at + c], out[at + d] = first, second, third, fourth

    return kernel


def linear(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    in_parallel(_linear_kernel(), x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.shape[0], *weight.shape)
    return out
