"""A vision encoder's attention, without a mask, with both of its matmuls in int16.

The keys are taken a block of `GROUP` at a time, so that a block's weights are one quantisation group.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.runtime.kernels.cpu.int16_matmul import (
    COLUMNS,
    GROUP,
    ROWS,
    matmul_tile,
    pack_panel,
    quads_in,
    quantise,
    round_group,
)
from triptych.runtime.kernels.cpu.intrinsics import (
    OPTIONS,
    address,
    aligned,
    f32,
    fill,
    keep_alive,
    pointer,
    row_max,
    wide_vectors,
)
from triptych.runtime.kernels.cpu.openmp import (
    KERNEL_SIGNATURE,
    as_bits,
    barrier,
    call,
    from_bits,
    next_task,
    run,
    shared_buffer,
    thread_range,
)

_TASK_ROWS = 96
_LOG2_E = 1.4426950408889634
# Rows a power of two apart would compete for the same places in the cache.
_STRIDE = GROUP + 16


def supports(q: Tensor, k: Tensor) -> bool:
    """`q` and `k` are [batch, heads, tokens, dim]. With few tokens, packing the keys costs more than it saves."""
    return q.dtype == torch.float32 and q.shape == k.shape and q.shape[3] <= GROUP <= q.shape[2]


def attend_int16(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are float32 [batch, tokens, heads, dim], and `dim` is at most GROUP."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = q.new_empty(q.shape)
    run(call(_kernel(), *q.shape, q, k, v, out, as_bits(scale)))
    return out


@cache
def _kernel() -> Any:
    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        tokens = args[1]
        heads = args[2]
        dim = args[3]
        scale = f32(from_bits(args[8]) * _LOG2_E)
        width = heads * dim
        blocks = -(-tokens // GROUP)
        count = args[0] * heads
        row_tiles = -(-tokens // _TASK_ROWS)
        size = _block_bytes(dim)[2]
        packed, memory = shared_buffer(args, count * blocks * size)
        for task in thread_range(count * blocks):
            head = task // blocks
            first = task % blocks * GROUP
            at = 4 * ((head // heads * tokens + first) * width + head % heads * dim)
            _pack(args[5] + at, args[6] + at, min(tokens - first, GROUP), width, dim, packed + task * size)
        barrier()
        task = next_task(args)
        while task < count * row_tiles:
            head = task // row_tiles
            top = task % row_tiles * _TASK_ROWS
            at = 4 * ((head // heads * tokens + top) * width + head % heads * dim)
            head_blocks = packed + head * blocks * size
            rows = min(tokens - top, _TASK_ROWS)
            _attend(args[4] + at, head_blocks, args[7] + at, rows, tokens, width, dim, scale)
            task = next_task(args)
        barrier()
        keep_alive(memory)

    return kernel


@njit(inline="always")
def _block_bytes(dim: int) -> tuple[int, int, int]:
    """Returns the sizes of a key panel, a value panel, and a whole block. Each panel ends with its metadata."""
    keys = 8 * COLUMNS * (quads_in(dim) + 1)
    values = 8 * COLUMNS * (GROUP // 4 + 1)
    return keys, values, GROUP // COLUMNS * keys + -(-dim // COLUMNS) * values


@njit(**OPTIONS)
def _pack(keys: int, values: int, count: int, width: int, dim: int, target: int) -> None:
    """Packs a head's keys and values for up to GROUP tokens, which lie `width` floats apart."""
    key_bytes, value_bytes, _ = _block_bytes(dim)
    for key in range(0, count, COLUMNS):
        panel = target + key // COLUMNS * key_bytes
        source = keys + 4 * key * width
        pack_panel(source, min(count - key, COLUMNS), 4 * width, dim, panel, panel + key_bytes - 8 * COLUMNS, f32(0))
    rows = pointer(values, f32(0))
    transposed = aligned(COLUMNS * _STRIDE, f32)
    for first in range(0, dim, COLUMNS):
        panel = target + GROUP // COLUMNS * key_bytes + first // COLUMNS * value_bytes
        columns = min(dim - first, COLUMNS)
        for key in range(GROUP):
            for i in range(columns):
                transposed[i * _STRIDE + key] = rows[key * width + first + i] if key < count else 0
        pack_panel(
            address(transposed, 0), columns, 4 * _STRIDE, GROUP, panel, panel + value_bytes - 8 * COLUMNS, f32(0)
        )
    keep_alive(transposed)


@njit(**OPTIONS)
def _attend(queries: int, packed: int, out: int, rows: int, tokens: int, width: int, dim: int, scale: Any) -> None:
    """Attends to one block of keys at a time, so that its scores stay in the L1 cache."""
    wide_vectors()
    key_bytes, value_bytes, size = _block_bytes(dim)
    padded_dim = -(-dim // COLUMNS) * COLUMNS
    q = aligned(rows * GROUP, np.int16)
    q_meta = aligned(2 * rows, f32)
    weights = aligned(ROWS * GROUP, np.int16)
    meta = aligned(2 * ROWS, f32)
    scores = aligned(ROWS * _STRIDE, f32)
    zeros = aligned(COLUMNS, f32)
    result = aligned(rows * padded_dim, f32)
    # Each row has its highest score and its sum of weights, both so far and within the current block.
    peaks = np.full(rows, f32(-1e30))
    totals = np.zeros(rows, f32)
    block_peaks = np.empty(ROWS, f32)
    block_totals = np.empty(ROWS, f32)
    fill(address(zeros, 0), COLUMNS, 0)
    fill(address(result, 0), rows * padded_dim, 0)
    for row in range(rows):
        quantise(queries + 4 * row * width, dim, address(q, row * GROUP), address(q_meta, 2 * row), f32(0))
        q_meta[2 * row] *= scale
    for first in range(0, tokens, GROUP):
        count = min(tokens - first, GROUP)
        block = packed + first // GROUP * size
        for top in range(0, rows, ROWS):
            height = min(rows - top, ROWS)
            left = (address(q, top * GROUP), address(q_meta, 2 * top))
            for key in range(0, count, COLUMNS):
                panel = block + key // COLUMNS * key_bytes
                target = (address(scores, key), 4 * _STRIDE)
                right = panel, panel + key_bytes - 8 * COLUMNS
                matmul_tile(target, (address(zeros, 0), 0), height, left, right, quads_in(dim), (0, 0))
            if count < GROUP:
                for row in range(height):
                    fill(address(scores, row * _STRIDE + count), GROUP - count, -1e30)
            _exponentiate(address(scores, 0), height, block_peaks, block_totals)
            for row in range(height):
                # No weight is above 1, so their sum bounds that of their squares.
                source = address(scores, row * _STRIDE)
                target_at = address(weights, row * GROUP)
                round_group(source, GROUP, target_at, address(meta, 2 * row), block_totals[row], f32(1), f32(0))
            for row in range(height):
                rise = block_peaks[row] - peaks[top + row]
                decay = _exp2(-abs(rise))
                if rise > 0:
                    peaks[top + row] = block_peaks[row]
                    totals[top + row] = totals[top + row] * decay + block_totals[row]
                    sums = pointer(address(result, (top + row) * padded_dim), f32(0))
                    for i in range(padded_dim):
                        sums[i] *= decay
                else:
                    totals[top + row] += block_totals[row] * decay
                    meta[2 * row] *= decay
            for i in range(0, dim, COLUMNS):
                panel = block + GROUP // COLUMNS * key_bytes + i // COLUMNS * value_bytes
                tile = (address(result, top * padded_dim + i), 4 * padded_dim)
                right = (panel, panel + value_bytes - 8 * COLUMNS)
                matmul_tile(tile, tile, height, (address(weights, 0), address(meta, 0)), right, GROUP // 4, (0, 0))
    for row in range(rows):
        source_row = pointer(address(result, row * padded_dim), f32(0))
        target_row = pointer(out + 4 * row * width, f32(0))
        for i in range(dim):
            target_row[i] = source_row[i] / totals[row]
    keep_alive((q, q_meta, weights, meta, scores, zeros, result))


@njit(**OPTIONS)
def _exponentiate(scores: int, rows: int, block_peaks: np.ndarray, block_totals: np.ndarray) -> None:
    """Turns each row of scores into weights whose largest is 1, so that they use all of int16's range."""
    wide_vectors()
    for row in range(rows):
        block_peaks[row] = row_max(scores + 4 * row * _STRIDE, GROUP)
    for row in range(rows):
        values = pointer(scores + 4 * row * _STRIDE, f32(0))
        peak = block_peaks[row]
        mass = f32(0)
        for i in range(GROUP):
            values[i] = _exp2(values[i] - peak)
            mass += values[i]
        block_totals[row] = mass


@njit(inline="always")
def _exp2(x: Any) -> Any:
    """Computes 2**x for x <= 0, to five digits, which is more than a quantised weight keeps."""
    x = x if x > f32(-64) else f32(-64)
    exponent = np.rint(x)
    r = x - exponent
    series = f32(1) + r * (f32(0.693124193) + r * (f32(0.240240986) + r * (f32(0.0559064247) + r * f32(0.00958285304))))
    return np.int32(f32(series).view(np.int32) + (np.int32(exponent) << 23)).view(f32)
