"""A linear layer whose matmul is in int16. A row's result does not depend on the other rows."""

import sys
from functools import cache
from typing import Any

import torch
from numba import cfunc, njit
from torch import Tensor, nn

from triptych.runtime.kernels.cpu.int16_matmul import COLUMNS, GROUP, ROWS, matmul_tile, pack_panel, quads_in, quantise
from triptych.runtime.kernels.cpu.intrinsics import (
    LIKE,
    OPTIONS,
    address,
    aligned,
    f32,
    from_f32,
    keep_alive,
    pointer,
    sigmoid,
    wide_vectors,
)
from triptych.runtime.kernels.cpu.openmp import (
    KERNEL_SIGNATURE,
    Call,
    barrier,
    call,
    next_task,
    run,
    shared_buffer,
    thread_range,
)

# This many bytes of input rows stay in a core's L2 cache while all the weights pass through.
_CHUNK_BYTES = 384 * 1024
_MANY_ROWS = 48


class Int16Linear(nn.Module):
    """With `gelu` set, the layer also applies the tanh approximation of GELU."""

    # `call` is the fastest path for up to this many rows.
    kernel_rows = sys.maxsize

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.data.contiguous()
        self.gelu = False
        self._outputs, self._inputs = weight.shape
        panels = -(-self._outputs // COLUMNS)
        self._panels = torch.empty(panels, -(-self._inputs // 4), 2, COLUMNS, 2, dtype=torch.int16)
        self._meta = torch.empty(panels, -(-self._inputs // GROUP), 2, COLUMNS, dtype=torch.int32)
        self._bias = torch.zeros(panels * COLUMNS, dtype=torch.float32)
        if linear.bias is not None:
            self._bias[: self._outputs] = linear.bias.data
        run(call(_pack_kernel(weight.dtype), *weight.shape, weight, self._panels, self._meta))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._inputs or x.dtype not in LIKE:
            raise ValueError(f"a layer of {self._inputs} inputs was given {x.dtype} {list(x.shape)}")
        x = x.contiguous()
        out = x.new_empty(*x.shape[:-1], self._outputs)
        run(self.call(x, out))
        return out

    def call(self, x: Tensor, out: Tensor) -> Call:
        sizes = x.numel() // self._inputs, self._outputs, self._inputs
        return call(_linear_kernel(x.dtype), *sizes, x, self._panels, self._meta, self._bias, out, self.gelu)


@cache
def _pack_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]
    size = dtype.itemsize

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        outputs = args[0]
        inputs = args[1]
        quads = quads_in(inputs)
        groups = (inputs + GROUP - 1) // GROUP
        for panel in thread_range((outputs + COLUMNS - 1) // COLUMNS):
            first = panel * COLUMNS
            source = args[2] + first * inputs * size
            target = args[3] + 8 * first * quads
            meta = 8 * first * groups
            pack_panel(source, min(outputs - first, COLUMNS), inputs * size, inputs, target, args[4] + meta, like)

    return kernel


@cache
def _linear_kernel(dtype: torch.dtype) -> Any:
    like = LIKE[dtype]
    size = dtype.itemsize

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        rows = args[0]
        outputs = args[1]
        inputs = args[2]
        gelu = args[8]
        quads = quads_in(inputs)
        groups = -(-inputs // GROUP)
        panels = -(-outputs // COLUMNS)
        left, memory = shared_buffer(args, groups * rows * (2 * GROUP + 8))
        meta = left + groups * rows * 2 * GROUP
        for row in thread_range(rows):
            for group in range(groups):
                source = args[3] + (row * inputs + group * GROUP) * size
                at = group * rows + row
                quantise(source, min(inputs - group * GROUP, GROUP), left + 2 * GROUP * at, meta + 8 * at, like)
        barrier()

        # A task is one panel for one chunk of rows. With few rows, each thread streams a fixed range of the weights.
        chunks = max(min(-(-2 * rows * max(inputs, 3 * GROUP) // _CHUNK_BYTES), rows // ROWS), 1)
        chunk = -(-rows // (chunks * ROWS)) * ROWS
        streaming = rows < _MANY_ROWS
        own_tasks = thread_range(panels * chunks)
        sums = aligned(chunk * COLUMNS, f32)
        task = own_tasks.start if streaming else next_task(args)
        while task < (own_tasks.stop if streaming else panels * chunks):
            top = task // panels * chunk
            first = task % panels * COLUMNS
            # When streaming, each tile prefetches a part of the next group, so that the memory is never idle.
            prefetch_step = -(-8 * COLUMNS // max(-(-min(rows - top, chunk) // ROWS), 1))
            for group in range(groups):
                right = args[4] + 8 * first * quads + 2 * GROUP * COLUMNS * group
                right_meta = args[5] + 8 * (first * groups + group * COLUMNS)
                depth = min(quads - group * GROUP // 4, GROUP // 4)
                last = group == groups - 1
                writes_output = last and size == 4 and not gelu and first + COLUMNS <= outputs
                for row in range(top, min(top + chunk, rows), ROWS):
                    tile = (address(sums, (row - top) * COLUMNS), 4 * COLUMNS)
                    at = group * rows + row
                    out = args[7] + size * (row * outputs + first)
                    height = min(rows - row, ROWS)
                    prefetch_at = right + 2 * GROUP * COLUMNS + (row - top) // ROWS * depth * prefetch_step
                    target = (out, 4 * outputs) if writes_output else tile
                    addend = tile if group else (args[6] + 4 * first, 0)  # The first group starts from the bias.
                    inputs_at = left + 2 * GROUP * at, meta + 8 * at
                    ahead = (prefetch_at, prefetch_step) if streaming else (0, 0)
                    matmul_tile(target, addend, height, inputs_at, (right, right_meta), depth, ahead)
                    if last and not writes_output:
                        values = pointer(tile[0], f32(0))
                        if gelu:
                            for i in range(height * COLUMNS):
                                values[i] = _gelu(values[i])
                        _store(values, pointer(out, like), height, outputs, outputs - first, like)
            task = task + 1 if streaming else next_task(args)
        barrier()
        keep_alive((memory, sums))

    return kernel


@njit(inline="always")
def _gelu(x: Any) -> Any:
    """GELU's tanh approximation equals x times a sigmoid."""
    return x * sigmoid(x * (f32(1.5957691216) + f32(0.0713548163) * x * x))


@njit(inline="always")
def _store(tile: Any, out: Any, rows: int, stride: int, columns: int, like: Any) -> None:
    for row in range(rows):
        # A loop of a fixed length becomes two vectors.
        if columns >= COLUMNS:
            for column in range(COLUMNS):
                out[row * stride + column] = from_f32(tile[row * COLUMNS + column], like)
        else:
            for column in range(columns):
                out[row * stride + column] = from_f32(tile[row * COLUMNS + column], like)
