"""A linear layer in 16-bit fixed point. A row's result does not depend on the other rows."""

import sys
from functools import cache
from typing import Any

import torch
from numba import cfunc, njit
from torch import Tensor, nn

from triptych.runtime.kernels.cpu.int16_matmul import BLOCK, COLUMNS, ROWS, multiply, pack_panel, quads_in, quantise
from triptych.runtime.kernels.cpu.intrinsics import (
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
from triptych.runtime.kernels.cpu.openmp import THREAD, Call, barrier, call, common, run, share, take

# So many bytes of input rows stay in a core's own cache while all the weights pass.
_CHUNK_BYTES = 384 * 1024
_MANY_ROWS = 48


class Int16Linear(nn.Module):
    """With `gelu` set, it also applies GELU's tanh form."""

    # For how many rows `call` is the fastest way.
    kernel_rows = sys.maxsize

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, self.gelu = linear.weight.data.contiguous(), False
        self._outputs, self._inputs = weight.shape
        panels = -(-self._outputs // COLUMNS)
        self._panels = torch.empty(panels, -(-self._inputs // 4), 2, COLUMNS, 2, dtype=torch.int16)
        self._notes = torch.empty(panels, -(-self._inputs // BLOCK), 2, COLUMNS, dtype=torch.int32)
        self._bias = torch.zeros(panels * COLUMNS, dtype=torch.float32)
        if linear.bias is not None:
            self._bias[: self._outputs] = linear.bias.data
        run(call(_pack_kernel(weight.dtype), *weight.shape, weight, self._panels, self._notes))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._inputs or x.dtype not in LIKE:
            raise ValueError(f"a layer of {self._inputs} inputs was given {x.dtype} {list(x.shape)}")
        x, out = x.contiguous(), x.new_empty(*x.shape[:-1], self._outputs)
        run(self.call(x, out))
        return out

    def call(self, x: Tensor, out: Tensor) -> Call:
        sizes = x.numel() // self._inputs, self._outputs, self._inputs
        return call(_linear_kernel(x.dtype), *sizes, x, self._panels, self._notes, self._bias, out, self.gelu)


@cache
def _pack_kernel(dtype: torch.dtype) -> Any:
    like, size = LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        outputs, inputs = args[0], args[1]
        quads, blocks = quads_in(inputs), (inputs + BLOCK - 1) // BLOCK
        for panel in share((outputs + COLUMNS - 1) // COLUMNS):
            first = panel * COLUMNS
            source, target, notes = args[2] + first * inputs * size, args[3] + 8 * first * quads, 8 * first * blocks
            pack_panel(source, min(outputs - first, COLUMNS), inputs * size, inputs, target, args[4] + notes, like)

    return kernel


@cache
def _linear_kernel(dtype: torch.dtype) -> Any:
    like, size = LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        rows, outputs, inputs, gelu = args[0], args[1], args[2], args[8]
        quads, blocks, panels = quads_in(inputs), -(-inputs // BLOCK), -(-outputs // COLUMNS)
        left, memory = common(args, blocks * rows * (2 * BLOCK + 8))
        notes = left + blocks * rows * 2 * BLOCK
        for row in share(rows):
            for block in range(blocks):
                source, at = args[3] + (row * inputs + block * BLOCK) * size, block * rows + row
                quantise(source, min(inputs - block * BLOCK, BLOCK), left + 2 * BLOCK * at, notes + 8 * at, like)
        barrier()

        # A task is a panel by a chunk of rows. With few rows, each thread streams through a stretch of the weights.
        chunks = max(min(-(-2 * rows * max(inputs, 3 * BLOCK) // _CHUNK_BYTES), rows // ROWS), 1)
        chunk, streams, own = -(-rows // (chunks * ROWS)) * ROWS, rows < _MANY_ROWS, share(panels * chunks)
        sums = aligned(chunk * COLUMNS, f32)
        task = own.start if streams else take(args)
        while task < (own.stop if streams else panels * chunks):
            top, first = task // panels * chunk, task % panels * COLUMNS
            # Its few tiles then share the fetching of the next block, so that the memory is busy during all of them.
            step = -(-8 * COLUMNS // max(-(-min(rows - top, chunk) // ROWS), 1))
            for block in range(blocks):
                right = args[4] + 8 * first * quads + 2 * BLOCK * COLUMNS * block
                right_notes = args[5] + 8 * (first * blocks + block * COLUMNS)
                depth, last = min(quads - block * BLOCK // 4, BLOCK // 4), block == blocks - 1
                direct = last and size == 4 and not gelu and first + COLUMNS <= outputs
                for row in range(top, min(top + chunk, rows), ROWS):
                    tile, at = (address(sums, (row - top) * COLUMNS), 4 * COLUMNS), block * rows + row
                    out, height = args[7] + size * (row * outputs + first), min(rows - row, ROWS)
                    later = right + 2 * BLOCK * COLUMNS + (row - top) // ROWS * depth * step
                    multiply(
                        (out, 4 * outputs) if direct else tile, tile if block else (args[6] + 4 * first, 0), height,
                        (left + 2 * BLOCK * at, notes + 8 * at), (right, right_notes), depth,
                        (later, step) if streams else (0, 0),
                    )  # fmt: skip
                    if last and not direct:
                        values = pointer(tile[0], f32(0))
                        for i in range(height * COLUMNS if gelu else 0):
                            values[i] = _gelu(values[i])
                        _store(values, pointer(out, like), height, outputs, outputs - first, like)
            task = task + 1 if streams else take(args)
        barrier()
        keep((memory, sums))

    return kernel


@njit(inline="always")
def _gelu(x: Any) -> Any:
    """The tanh form is x times a sigmoid."""
    return x * sigmoid(x * (f32(1.5957691216) + f32(0.0713548163) * x * x))


@njit(inline="always")
def _store(tile: Any, out: Any, rows: int, stride: int, room: int, like: Any) -> None:
    for row in range(rows):
        # A loop of a fixed length becomes two vectors.
        if room >= COLUMNS:
            for column in range(COLUMNS):
                out[row * stride + column] = narrow(tile[row * COLUMNS + column], like)
        else:
            for column in range(room):
                out[row * stride + column] = narrow(tile[row * COLUMNS + column], like)
