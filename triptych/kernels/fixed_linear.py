"""A linear layer in 16-bit fixed point. A row's result does not depend on the other rows."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor, nn

from triptych.kernels.calls import THREAD, Call, call, run, share, thread_count
from triptych.kernels.fixed_point import BLOCK, COLUMNS, ROWS, multiply, pack_panel, quantise
from triptych.kernels.intrinsics import (
    LIKE,
    OPTIONS,
    address,
    aligned,
    f32,
    keep,
    narrow,
    pointer,
    sigmoid,
    wide_vectors,
)

# So many bytes of input rows stay in a core's own cache while all the weights pass.
_CHUNK_BYTES = 384 * 1024
_MANY_ROWS = 96


class FixedLinear(nn.Module):
    """With `gelu` set, it also applies GELU's tanh form."""

    # For how many rows `call` is the fastest way.
    kernel_rows = sys.maxsize

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, self.gelu = linear.weight.data.contiguous(), False
        self._outputs, self._inputs = weight.shape
        panels = -(-self._outputs // COLUMNS)
        self._panels = torch.empty(panels, (self._inputs + 1) // 2, COLUMNS, 2, dtype=torch.int16)
        self._scales = torch.empty(panels, -(-self._inputs // BLOCK), COLUMNS, dtype=torch.float32)
        self._bias = torch.zeros(panels * COLUMNS, dtype=torch.float32)
        if linear.bias is not None:
            self._bias[: self._outputs] = linear.bias.data
        run(call(_pack_kernel(weight.dtype), *weight.shape, weight, self._panels, self._scales))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._inputs or x.dtype not in LIKE:
            raise ValueError(f"a layer of {self._inputs} inputs was given {x.dtype} {list(x.shape)}")
        x, out = x.contiguous(), x.new_empty(*x.shape[:-1], self._outputs)
        run(self.call(x, out))
        return out

    def call(self, x: Tensor, out: Tensor) -> Call:
        sizes = x.numel() // self._inputs, self._outputs, self._inputs
        return call(_linear_kernel(x.dtype), *sizes, x, self._panels, self._scales, self._bias, out, self.gelu)


@cache
def _pack_kernel(dtype: torch.dtype) -> Any:
    like, size = LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        outputs, inputs = args[0], args[1]
        pairs, blocks = (inputs + 1) // 2, (inputs + BLOCK - 1) // BLOCK
        for panel in share((outputs + COLUMNS - 1) // COLUMNS):
            first = panel * COLUMNS
            source, target, scales = args[2] + first * inputs * size, args[3] + 4 * first * pairs, 4 * first * blocks
            pack_panel(source, min(outputs - first, COLUMNS), inputs * size, inputs, target, args[4] + scales, like)

    return kernel


@cache
def _linear_kernel(dtype: torch.dtype) -> Any:
    like, size = LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        outputs, inputs, gelu = args[1], args[2], args[8]
        bias, out = pointer(args[6], f32(0)), pointer(args[7], like)
        pairs, blocks, count = (inputs + 1) // 2, -(-inputs // BLOCK), -(-outputs // COLUMNS)
        # With few rows, the threads divide the weights, so that each is read once. With many, they divide the rows.
        divides_rows = args[0] >= _MANY_ROWS * thread_count()
        own, panels = (share(args[0]), range(count)) if divides_rows else (range(args[0]), share(count))
        chunk = max(min(_CHUNK_BYTES // (2 * BLOCK * blocks * ROWS) * ROWS, len(own)), ROWS)
        left, left_scales = aligned(blocks * chunk * BLOCK, np.int16), np.empty(blocks * chunk, f32)
        tile = aligned(ROWS * COLUMNS, f32)
        values = pointer(address(tile, 0), f32(0))
        for top in range(own.start, own.stop, chunk):
            height = min(own.stop - top, chunk)
            for row in range(height):
                for block in range(blocks):
                    source, at = args[3] + ((top + row) * inputs + block * BLOCK) * size, block * chunk + row
                    length = min(inputs - block * BLOCK, BLOCK)
                    left_scales[at] = quantise(source, length, address(left, at * BLOCK), like)
            for panel in panels:
                first = panel * COLUMNS
                for row in range(0, height, ROWS):
                    rows = min(height - row, ROWS)
                    for r in range(rows):
                        for column in range(COLUMNS):
                            values[r * COLUMNS + column] = bias[first + column]
                    for block in range(blocks):
                        at = block * chunk + row
                        multiply(
                            address(tile, 0), 4 * COLUMNS, rows, address(left, at * BLOCK), address(left_scales, at),
                            args[4] + 4 * first * pairs + 2 * BLOCK * COLUMNS * block,
                            args[5] + 4 * (first * blocks + block * COLUMNS),
                            min(pairs - block * BLOCK // 2, BLOCK // 2),
                        )  # fmt: skip
                    for i in range(rows * COLUMNS if gelu else 0):
                        values[i] = _gelu(values[i])
                    _store(values, out, (top + row) * outputs + first, rows, outputs, outputs - first, like)
        keep((left, left_scales, tile))

    return kernel


@njit(inline="always")
def _gelu(x: Any) -> Any:
    """The tanh form is x times a sigmoid."""
    return x * sigmoid(x * (f32(1.5957691216) + f32(0.0713548163) * x * x))


@njit(inline="always")
def _store(tile: Any, out: Any, at: int, rows: int, stride: int, room: int, like: Any) -> None:
    for row in range(rows):
        # A loop of a fixed length becomes two vectors.
        if room >= COLUMNS:
            for column in range(COLUMNS):
                out[at + row * stride + column] = narrow(tile[row * COLUMNS + column], like)
        else:
            for column in range(room):
                out[at + row * stride + column] = narrow(tile[row * COLUMNS + column], like)
