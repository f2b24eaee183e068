"""Rounds activations to FP8, with a scale for each token.

The operations of `ops` that come before a matmul are here again, fused with that rounding. Inputs are contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from triptych.runtime.fp8 import FP8, FP8_MAX, MIN_SCALE, Fp8Rows
from triptych.runtime.kernels.gpu.ops import added_layer_norm, added_rms_norm

_MAX = tl.constexpr(FP8_MAX)
_MIN_SCALE = tl.constexpr(MIN_SCALE)


@triton.jit
def _row(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns where this program's row starts, its columns, and which of those exist."""
    column = tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) * WIDTH, column, column < WIDTH


@triton.jit
def _store_scale(scales: tl.tensor, peak: tl.tensor) -> tl.tensor:
    scale = tl.maximum(peak / _MAX, _MIN_SCALE)
    tl.store(scales + tl.program_id(0), scale)
    return scale


@triton.jit
def _store(out: tl.tensor, scales: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """`values` must be zero outside the row."""
    scale = _store_scale(scales, tl.max(tl.abs(values)))
    tl.store(out, (values / scale).to(tl.float8e4nv), inside)


@triton.jit
def _quantize_rows(out: tl.tensor, scales: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start, column, inside = _row(WIDTH, BLOCK)
    _store(out + start + column, scales, tl.load(x + start + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _add_rms_norm(
    out: tl.tensor, scales: tl.tensor, residual: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, column, inside = _row(WIDTH, BLOCK)
    values = added_rms_norm(residual + start, x + start, weight, eps, WIDTH, BLOCK)
    _store(out + start + column, scales, values, inside)


@triton.jit
def _add_layer_norm(
    out: tl.tensor, scales: tl.tensor, residual: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, column, inside = _row(WIDTH, BLOCK)
    values = added_layer_norm(residual + start, x + start, weight, bias, eps, WIDTH, BLOCK)
    _store(out + start + column, scales, values, inside)


@triton.jit
def _silu_mul(out: tl.tensor, scales: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start, column, inside = _row(WIDTH, BLOCK)
    gate = tl.load(gate_up + 2 * start + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + WIDTH + column, inside, 0.0).to(tl.float32)
    _store(out + start + column, scales, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _load_gelu_tanh(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(x, inside, 0.0).to(tl.float32)
    # (1 + tanh(y)) / 2 is sigmoid(2y), and the first constant is 2 * sqrt(2 / pi).
    return values * tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))


@triton.jit
def _gelu_tanh(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr
) -> None:
    start, column, inside = _row(WIDTH, MAIN)
    later = MAIN + tl.arange(0, REST)
    main = _load_gelu_tanh(x + start + column, inside)
    rest = _load_gelu_tanh(x + start + later, later < WIDTH)
    scale = _store_scale(scales, tl.maximum(tl.max(tl.abs(main)), tl.max(tl.abs(rest))))
    tl.store(out + start + column, (main / scale).to(tl.float8e4nv), inside)
    tl.store(out + start + later, (rest / scale).to(tl.float8e4nv), later < WIDTH)


def _empty_rows(like: Tensor, width: int) -> Fp8Rows:
    values = like.new_empty(len(like), width, dtype=FP8)
    return Fp8Rows(values, like.new_empty(len(like), 1, dtype=torch.float32), like.dtype)


def _run(kernel: triton.JITFunction, width: int, first: Tensor, *others: Tensor | float) -> Fp8Rows:
    """The result has a row of `width` for each of `first`."""
    out = _empty_rows(first, width)
    block = triton.next_power_of_2(width)
    warps = 4 if block <= 2048 else 8 if block <= 8192 else 16
    kernel[(len(first),)](out.values, out.scales, first, *others, width, block, num_warps=warps)
    return out


def quantize_rows(x: Tensor) -> Fp8Rows:
    return _run(_quantize_rows, x.shape[1], x)


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Fp8Rows:
    return _run(_add_rms_norm, x.shape[1], residual, x, weight, eps)


def add_layer_norm_(residual: Tensor, x: Tensor, norm: nn.LayerNorm) -> Fp8Rows:
    return _run(_add_layer_norm, x.shape[1], residual, x, norm.weight, norm.bias, norm.eps)


def silu_mul(gate_up: Tensor) -> Fp8Rows:
    return _run(_silu_mul, gate_up.shape[1] // 2, gate_up)


def gelu_tanh(x: Tensor) -> Fp8Rows:
    """A row is loaded as two blocks. One would pad SigLIP's 4,304 columns to 8,192, and compute GELU for all."""
    tokens, width = x.shape
    out = _empty_rows(x, width)
    main = triton.next_power_of_2(width) // 2
    rest = triton.next_power_of_2(width - main)
    _gelu_tanh[(tokens,)](out.values, out.scales, x, width, main, rest, num_warps=4)
    return out
