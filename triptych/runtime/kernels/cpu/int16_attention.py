"""A tower's attention, without a mask, with both of its products in 16-bit fixed point."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.runtime.kernels.cpu.int16_matmul import (
    BLOCK,
    COLUMNS,
    ROWS,
    multiply,
    pack_panel,
    quads_in,
    quantise,
    round_block,
)
from triptych.runtime.kernels.cpu.intrinsics import (
    OPTIONS,
    address,
    aligned,
    f32,
    fill,
    greatest,
    keep,
    pointer,
    wide_vectors,
)
from triptych.runtime.kernels.cpu.openmp import THREAD, as_bits, barrier, call, common, from_bits, run, share, take

_TASK_ROWS, _LOG2_E = 96, 1.4426950408889634
# Rows a power of two apart would compete for the same places in the cache.
_STRIDE = BLOCK + 16


def fits(q: Tensor, k: Tensor) -> bool:
    """For [batch, heads, tokens, dim]. Over few tokens, packing the keys costs more than it saves."""
    return q.dtype == torch.float32 and q.shape == k.shape and q.shape[3] <= BLOCK <= q.shape[2]


def attend_all(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are float32 [batch, tokens, heads, dim], and `dim` is at most BLOCK."""
    q, k, v, out = q.contiguous(), k.contiguous(), v.contiguous(), q.new_empty(q.shape)
    run(call(_kernel(), *q.shape, q, k, v, out, as_bits(scale)))
    return out


@cache
def _kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        tokens, heads, dim, scale = args[1], args[2], args[3], f32(from_bits(args[8]) * _LOG2_E)
        width, blocks, count, groups = heads * dim, -(-tokens // BLOCK), args[0] * heads, -(-tokens // _TASK_ROWS)
        size = _block_bytes(dim)[2]
        packed, memory = common(args, count * blocks * size)
        for task in share(count * blocks):
            head, first = task // blocks, task % blocks * BLOCK
            at = 4 * ((head // heads * tokens + first) * width + head % heads * dim)
            _pack(args[5] + at, args[6] + at, min(tokens - first, BLOCK), width, dim, packed + task * size)
        barrier()
        task = take(args)
        while task < count * groups:
            head, top = task // groups, task % groups * _TASK_ROWS
            at = 4 * ((head // heads * tokens + top) * width + head % heads * dim)
            stored = packed + head * blocks * size
            _attend(args[4] + at, stored, args[7] + at, min(tokens - top, _TASK_ROWS), tokens, width, dim, scale)
            task = take(args)
        barrier()
        keep(memory)

    return kernel


@njit(inline="always")
def _block_bytes(dim: int) -> tuple[int, int, int]:
    """Of a panel of keys, of one of values, and of all those for BLOCK tokens. A panel ends with its notes."""
    keys, values = 8 * COLUMNS * (quads_in(dim) + 1), 8 * COLUMNS * (BLOCK // 4 + 1)
    return keys, values, BLOCK // COLUMNS * keys + -(-dim // COLUMNS) * values


@njit(**OPTIONS)
def _pack(keys: int, values: int, count: int, width: int, dim: int, target: int) -> None:
    """A head's keys and values for up to BLOCK tokens, which lie `width` floats apart."""
    key_bytes, value_bytes, _ = _block_bytes(dim)
    for key in range(0, count, COLUMNS):
        panel, source = target + key // COLUMNS * key_bytes, keys + 4 * key * width
        pack_panel(source, min(count - key, COLUMNS), 4 * width, dim, panel, panel + key_bytes - 8 * COLUMNS, f32(0))
    rows, turned = pointer(values, f32(0)), aligned(COLUMNS * _STRIDE, f32)
    for first in range(0, dim, COLUMNS):
        panel = target + BLOCK // COLUMNS * key_bytes + first // COLUMNS * value_bytes
        columns = min(dim - first, COLUMNS)
        for key in range(BLOCK):
            for i in range(columns):
                turned[i * _STRIDE + key] = rows[key * width + first + i] if key < count else 0
        pack_panel(address(turned, 0), columns, 4 * _STRIDE, BLOCK, panel, panel + value_bytes - 8 * COLUMNS, f32(0))
    keep(turned)


@njit(**OPTIONS)
def _attend(queries: int, stored: int, out: int, rows: int, tokens: int, width: int, dim: int, scale: Any) -> None:
    """A block of keys at a time, so that its scores stay in the nearest cache."""
    wide_vectors()
    (key_bytes, value_bytes, size), wide = _block_bytes(dim), -(-dim // COLUMNS) * COLUMNS
    q, q_notes = aligned(rows * BLOCK, np.int16), aligned(2 * rows, f32)
    weights, notes = aligned(ROWS * BLOCK, np.int16), aligned(2 * ROWS, f32)
    scores, zeros, result = aligned(ROWS * _STRIDE, f32), aligned(COLUMNS, f32), aligned(rows * wide, f32)
    # By row: the highest score so far, and the sum of the weights. Then the same for one block.
    peaks, totals = np.full(rows, f32(-1e30)), np.zeros(rows, f32)
    highest, masses = np.empty(ROWS, f32), np.empty(ROWS, f32)
    fill(address(zeros, 0), COLUMNS, 0)
    fill(address(result, 0), rows * wide, 0)
    for row in range(rows):
        quantise(queries + 4 * row * width, dim, address(q, row * BLOCK), address(q_notes, 2 * row), f32(0))
        q_notes[2 * row] *= scale
    for first in range(0, tokens, BLOCK):
        count, block = min(tokens - first, BLOCK), stored + first // BLOCK * size
        for top in range(0, rows, ROWS):
            height, left = min(rows - top, ROWS), (address(q, top * BLOCK), address(q_notes, 2 * top))
            for key in range(0, count, COLUMNS):
                panel, target = block + key // COLUMNS * key_bytes, (address(scores, key), 4 * _STRIDE)
                right = panel, panel + key_bytes - 8 * COLUMNS
                multiply(target, (address(zeros, 0), 0), height, left, right, quads_in(dim), (0, 0))
            for row in range(height if count < BLOCK else 0):
                fill(address(scores, row * _STRIDE + count), BLOCK - count, -1e30)
            _soften(address(scores, 0), height, highest, masses)
            for row in range(height):
                # No weight is above 1, so their sum bounds that of their squares.
                source, target_at = address(scores, row * _STRIDE), address(weights, row * BLOCK)
                round_block(source, BLOCK, target_at, address(notes, 2 * row), masses[row], f32(1), f32(0))
            for row in range(height):
                rise = highest[row] - peaks[top + row]
                smaller = _power_of_two(-abs(rise))
                if rise > 0:
                    peaks[top + row], totals[top + row] = highest[row], totals[top + row] * smaller + masses[row]
                    sums = pointer(address(result, (top + row) * wide), f32(0))
                    for i in range(wide):
                        sums[i] *= smaller
                else:
                    totals[top + row] += masses[row] * smaller
                    notes[2 * row] *= smaller
            for i in range(0, dim, COLUMNS):
                panel = block + BLOCK // COLUMNS * key_bytes + i // COLUMNS * value_bytes
                tile, right = (address(result, top * wide + i), 4 * wide), (panel, panel + value_bytes - 8 * COLUMNS)
                multiply(tile, tile, height, (address(weights, 0), address(notes, 0)), right, BLOCK // 4, (0, 0))
    for row in range(rows):
        source_row, target_row = pointer(address(result, row * wide), f32(0)), pointer(out + 4 * row * width, f32(0))
        for i in range(dim):
            target_row[i] = source_row[i] / totals[row]
    keep((q, q_notes, weights, notes, scores, zeros, result))


@njit(**OPTIONS)
def _soften(scores: int, rows: int, highest: np.ndarray, masses: np.ndarray) -> None:
    """Each row of BLOCK scores becomes powers of two, of which the largest is 1."""
    wide_vectors()
    for row in range(rows):
        highest[row] = greatest(scores + 4 * row * _STRIDE, BLOCK)
    for row in range(rows):
        values, peak, mass = pointer(scores + 4 * row * _STRIDE, f32(0)), highest[row], f32(0)
        for i in range(BLOCK):
            values[i] = _power_of_two(values[i] - peak)
            mass += values[i]
        masses[row] = mass


@njit(inline="always")
def _power_of_two(x: Any) -> Any:
    """For x up to 0, and to five digits, which is more than a weight keeps."""
    x = x if x > f32(-64) else f32(-64)
    whole = np.rint(x)
    r = x - whole
    series = f32(1) + r * (f32(0.693124193) + r * (f32(0.240240986) + r * (f32(0.0559064247) + r * f32(0.00958285304))))
    return np.int32(f32(series).view(np.int32) + (np.int32(whole) << 23)).view(f32)
