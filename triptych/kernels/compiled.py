"""The decoder's small operations for a CPU, compiled by Numba, so that no C compiler is needed.

A decoding step streams every weight through the caches, after which each of torch's calls costs far more than its
arithmetic. Each kernel here replaces a dozen of them. They take addresses, and `like`, a scalar whose type says how
elements are stored: float32, or uint16 for bfloat16. All arithmetic is in float32.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic
from torch import Tensor

from triptych.kernels.plain import silu_mul

__all__ = ["add_rms_norm_", "attend", "linear", "rotate_", "silu_mul"]

LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
_OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_I32 = ir.IntType(32)
f32 = np.float32

# Torch's own OpenMP threads. Numba's `parallel` would turn on nested teams, which slows torch's attention tenfold.
_start_threads = ctypes.CDLL(None).GOMP_parallel
_thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_THREAD = types.void(types.CPointer(types.int64))


def _in_parallel(kernel: Any, *args: int) -> None:
    _start_threads(ctypes.c_void_p(kernel.address), (ctypes.c_int64 * len(args))(*args), torch.get_num_threads(), 0)


@intrinsic
def _pointer(typing: Any, address: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), emit


@intrinsic
def _widen(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(value), emit


@intrinsic
def _narrow(typing: Any, value: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like == types.float32:
            return args[0]
        # Round to nearest, ties to even.
        bits = builder.bitcast(args[0], _I32)
        bias = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, bias), _I32(16)), ir.IntType(16))

    return like(types.float32, like), emit


@njit(inline="always")
def _norm(source: Any, target: Any, at: int, weight: Any, width: int, eps: float, like: Any) -> None:
    squares = f32(0)
    for i in range(width):
        squares += _widen(source[at + i]) * _widen(source[at + i])
    scale = f32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        target[at + i] = _narrow(_widen(source[at + i]) * scale * _widen(weight[i]), like)


@njit(**_OPTIONS)
def _add_rms_norm(residual: Any, x: Any, weight: Any, out: Any, tokens: int, width: int, eps: float, like: Any) -> None:
    sums, addends = _pointer(residual, like), _pointer(x, like)
    for at in range(0, tokens * width, width):
        for i in range(at, at + width):
            sums[i] = _narrow(_widen(sums[i]) + _widen(addends[i]), like)
        _norm(sums, _pointer(out, like), at, _pointer(weight, like), width, eps, like)


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _add_rms_norm(residual.data_ptr(), x.data_ptr(), weight.data_ptr(), out.data_ptr(), *x.shape, eps, LIKE[x.dtype])
    return out


@njit(**_OPTIONS)
def _rotate(
    qk: Any, angles: Any, q_norm: Any, k_norm: Any,
    tokens: int, heads: int, dim: int, stride: int, q_heads: int, eps: float, like: Any,
) -> None:  # fmt: skip
    x, turns, half = _pointer(qk, like), _pointer(angles, f32(0)), dim // 2
    for token in range(tokens):
        for head in range(heads):
            at = token * stride + head * dim
            if q_norm:
                _norm(x, x, at, _pointer(q_norm if head < q_heads else k_norm, like), dim, eps, like)
            for i in range(half):
                first, second = _widen(x[at + i]), _widen(x[at + half + i])
                cos, sin = turns[token * dim + i], turns[token * dim + half + i]
                x[at + i] = _narrow(first * cos - second * sin, like)
                x[at + half + i] = _narrow(second * cos + first * sin, like)


def rotate_(qk: Tensor, angles: Tensor, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    q_norm, k_norm = (norms[0].data_ptr(), norms[1].data_ptr()) if norms else (0, 0)
    _rotate(qk.data_ptr(), angles.data_ptr(), q_norm, k_norm, *qk.shape, qk.stride(0), heads, eps, LIKE[qk.dtype])


@cache
def _attention_kernel(heads: int, kv_heads: int, dim: int, page: int, bfloat16: bool) -> Any:
    """What each thread runs. With the sizes as constants, the inner loops unroll into vector code."""
    group, width, scale = heads // kv_heads, 2 * kv_heads * dim, dim**-0.5
    like = LIKE[torch.bfloat16 if bfloat16 else torch.float32]

    @cfunc(_THREAD, **_OPTIONS)
    def kernel(args: Any) -> None:
        queries, stored, out = _pointer(args[0], like), _pointer(args[1], like), _pointer(args[2], like)
        singles, pages, count, stride = _pointer(args[3], args[3]), _pointer(args[4], args[4]), args[5], args[6]
        query, result = np.empty(dim, f32), np.empty(dim, f32)
        for task in range(_thread_number(), count * heads, _thread_count()):
            block, head = task // heads * 4, task % heads
            row, length, table = singles[block], singles[block + 2] + 1, singles[block + 3]
            for i in range(dim):
                query[i], result[i] = _widen(queries[row * stride + head * dim + i]) * f32(scale), 0
            scores, peak, total = np.empty(length, f32), f32(-1e30), f32(0)
            for key in range(length):
                at = (pages[table + key // page] * page + key % page) * width + head // group * dim
                score = f32(0)
                for i in range(dim):
                    score += query[i] * _widen(stored[at + i])
                scores[key], peak = score, max(peak, score)
            for key in range(length):
                scores[key] = np.exp(scores[key] - peak)
                total += scores[key]
            for key in range(length):
                at = (pages[table + key // page] * page + key % page) * width + (kv_heads + head // group) * dim
                weight = scores[key]
                for i in range(dim):
                    result[i] += weight * _widen(stored[at + i])
            for i in range(dim):
                out[(row * heads + head) * dim + i] = _narrow(result[i] / total, like)

    return kernel


def attend(queries: Tensor, cache: Tensor, singles: Tensor, pages: Tensor, out: Tensor) -> None:
    """As `paged.attend`, for blocks of one query."""
    _, heads, dim = queries.shape
    kernel = _attention_kernel(heads, cache.shape[2] // 2, dim, cache.shape[1], out.dtype == torch.bfloat16)
    _in_parallel(
        kernel, *(t.data_ptr() for t in (queries, cache, out, singles, pages)), len(singles), queries.stride(0)
    )


@cache
def _linear_kernel() -> Any:
    @cfunc(_THREAD, **_OPTIONS)
    def kernel(args: Any) -> None:
        x, weight, out = _pointer(args[0], f32(0)), _pointer(args[1], np.uint16(0)), _pointer(args[2], f32(0))
        rows, outputs, inputs = args[3], args[4], args[5]
        # Four outputs at a time share the loads of x. They lie far apart, so that each streams through memory.
        quarter = (outputs + 3) // 4
        for a in range(
            quarter * _thread_number() // _thread_count(), quarter * (_thread_number() + 1) // _thread_count()
        ):
            b, c, d = (
                min(a + quarter, outputs - 1),
                min(a + 2 * quarter, outputs - 1),
                min(a + 3 * quarter, outputs - 1),
            )
            for row in range(rows):
                first = second = third = fourth = f32(0)
                for i in range(inputs):
                    value = x[row * inputs + i]
                    first += value * _widen(weight[a * inputs + i])
                    second += value * _widen(weight[b * inputs + i])
                    third += value * _widen(weight[c * inputs + i])
                    fourth += value * _widen(weight[d * inputs + i])
                at = row * outputs
                out[at + a], out[at + b], out[at + c], out[at + d] = first, second, third, fourth

    return kernel


def linear(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    _in_parallel(_linear_kernel(), x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.shape[0], *weight.shape)
    return out
