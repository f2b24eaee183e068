"""Matmul in 16-bit integers, for x86 CPUs, whose vectors multiply twice as many of them as floats.

Both operands are quantised in groups of `GROUP` inputs, and each group is scaled to an L2 norm just under 2**15.5. By
Cauchy-Schwarz, the dot product of two groups then fits 32 bits. Groups are added up in float32. Rounding moves a group
by about 0.01% of its norm, while rounding to bfloat16 moves it by about 0.17%.

A group is read in quads: two inputs from its first half, and the two at the same place in its second half. Its
metadata is two 32-bit words: its scale, and the dot product of its halves. The layouts are:

    left operand:   [groups, rows, GROUP]            with metadata [groups, rows, 2]
    right operand:  [panels, quads, 2, COLUMNS, 2]   with metadata [panels, groups, 2, COLUMNS]

A panel is `COLUMNS` of the outputs.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from triptych.runtime.kernels.cpu.intrinsics import (
    OPTIONS,
    address,
    emit_broadcast,
    emit_call,
    emit_prefetch,
    f32,
    pointer,
    tile_intrinsic,
    to_f32,
    wide_vectors,
)

# These are Numba's features, not the CPU's. On some virtual machines it omits AVX, and LLVM would then abort.
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_AVX2 = "+avx2" in _FEATURES
# An output tile fills the vector registers, with two for each row.
_LANES, ROWS = (16, 12) if "+avx512bw" in _FEATURES else (8, 6)
COLUMNS = 2 * _LANES
GROUP = 256
_HAS_VNNI = ("+avx512vnni" if _LANES == 16 else "+avxvnni") in _FEATURES
# AMD's cores, which alone have SSE4a, have two vector units that only add. Winograd's identity gives them work:
# a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. In integers it is exact, as long as those sums fit 16 bits.
_WINOGRAD = _LANES == 16 and _HAS_VNNI and "+sse4a" in _FEATURES
_MAX_NORM = 46_300
_MAX_VALUE = 16_383 if _WINOGRAD else 32_767
_PREFETCH_BYTES = 2048
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_SUMS = ir.VectorType(_I32, _LANES)
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * _LANES)


@njit(inline="always")
def quads_in(count: int) -> int:
    return (count + 3) // 4


@njit(inline="always")
def round_group(source: Any, count: int, target: Any, meta: Any, squares: Any, peak: Any, like: Any) -> None:
    """Quantises one group, given upper bounds on the sum of its squares and on the largest square."""
    values = pointer(source, like)
    integers = pointer(target, np.int16(0))
    half = 2 * quads_in(count)
    halves_dot = np.int32(0)
    inverse = f32(_MAX_NORM) / np.sqrt(squares + max(peak * f32((_MAX_NORM / _MAX_VALUE) ** 2) - squares, f32(1e-30)))
    for i in range(count):
        integers[i] = np.int16(np.rint(to_f32(values[i]) * inverse))
    for i in range(count, 2 * half):
        integers[i] = 0
    if _WINOGRAD:
        for i in range(half):
            halves_dot = np.int32(halves_dot + np.int32(integers[i]) * np.int32(integers[half + i]))
    pointer(meta, f32(0))[0] = f32(1) / inverse
    pointer(meta, np.int32(0))[1] = halves_dot


@njit(inline="always")
def _quantise(source: Any, count: int, target: Any, meta: Any, like: Any) -> None:
    values = pointer(source, like)
    squares = f32(0)
    peak = np.int32(0)
    for i in range(count):
        square = to_f32(values[i]) * to_f32(values[i])
        # Positive floats sort as their bits do, and only a maximum of integers vectorises.
        squares = squares + square
        peak = max(peak, f32(square).view(np.int32))
    round_group(source, count, target, meta, squares, np.int32(peak).view(f32), like)


@njit(**OPTIONS)
def quantise(source: Any, count: int, target: Any, meta: Any, like: Any) -> None:
    """Quantises one group from the address `source` to the address `target`, padded to whole quads."""
    wide_vectors()
    # Loops of a known length unroll.
    if count == GROUP:
        _quantise(source, GROUP, target, meta, like)
    elif count == 64:
        _quantise(source, 64, target, meta, like)
    else:
        _quantise(source, count, target, meta, like)


@njit(**OPTIONS)
def pack_panel(source: Any, outputs: int, stride: int, inputs: int, panel: Any, meta: Any, like: Any) -> None:
    """Packs `outputs` rows, which lie `stride` bytes apart. The panel's further columns get a scale of zero."""
    group = np.zeros(GROUP // 2 + 2, np.int32)
    size = np.array([like]).itemsize
    pairs = pointer(panel, np.int32(0))
    words = pointer(meta, np.int32(0))
    for column in range(COLUMNS):
        for first in range(0, inputs, GROUP):
            count = min(inputs - first, GROUP)
            at = source + min(column, outputs - 1) * stride + first * size
            quantise(at, count, address(group, 0), address(group, GROUP // 2), like)
            meta_at = first // GROUP * 2 * COLUMNS + column
            quads = quads_in(count)
            words[meta_at] = group[-2] if column < outputs else 0
            words[meta_at + COLUMNS] = group[-1]
            for quad in range(quads):
                place = (first // 2 + 2 * quad) * COLUMNS + column
                pairs[place] = group[quad]
                pairs[place + COLUMNS] = group[quads + quad]


@njit(**OPTIONS)
def matmul_tile(target: Any, addend: Any, rows: int, left: Any, right: Any, quads: int, ahead: Any) -> None:
    """Computes `target = left @ right + addend` over one group, for up to ROWS rows of COLUMNS floats.

    `target` and `addend` are each an address and a row stride in bytes, and may be the same. `left` and `right` are
    each an address and that of the metadata. `ahead` is (0, 0), or an address to prefetch from and the bytes to
    prefetch for each quad, up to 8 * COLUMNS.
    """
    wide_vectors()
    _matmul_tile(rows, quads, *target, *addend, *left, *right, *ahead)


def _emit_tile(
    builder: Any, rows: int, quads: Any, target: Any, target_stride: Any, addend: Any, addend_stride: Any,
    left: Any, left_meta: Any, right: Any, right_meta: Any, ahead: Any, ahead_step: Any,
) -> None:  # fmt: skip
    def advance(address: Any, count: Any, size: int) -> Any:
        return builder.gep(address, [builder.mul(count, _I64(size))])

    def place(address: Any, offset: int, element_type: Any) -> Any:
        return builder.bitcast(builder.gep(address, [_I64(offset)]), element_type.as_pointer())

    def load(address: Any, offset: int, element_type: Any) -> Any:
        return builder.load(place(address, offset, element_type), align=2)

    def broadcast(value: Any) -> Any:
        return emit_broadcast(builder, value, _LANES)

    def add_int16(a: Any, b: Any) -> Any:
        return builder.bitcast(builder.add(builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)), _SUMS)

    target, addend, left, left_meta, right, right_meta, ahead = (
        builder.inttoptr(each, cgutils.voidptr_t)
        for each in (target, addend, left, left_meta, right, right_meta, ahead)
    )
    width = 4 * COLUMNS
    halves = range(0, 4 * COLUMNS, 4 * _LANES)
    lines = range(0, 8 * COLUMNS, 64)
    # Winograd's identity on two rows in three gives the multiplying and the adding units equal work.
    uses_winograd = [_WINOGRAD and row % 3 < 2 for row in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, _SUMS(None)) for _ in halves] for _ in range(rows)]
    with cgutils.for_range(builder, quads) as loop:
        weights_at = advance(right, loop.index, 2 * width)
        first = advance(left, loop.index, 4)
        with builder.if_else(cgutils.is_true(builder, ahead_step)) as (from_memory, from_cache):
            with from_memory:
                wanted = builder.gep(ahead, [builder.mul(loop.index, ahead_step)])
                for line in lines:
                    offset = builder.udiv(builder.mul(ahead_step, _I64(line)), _I64(2 * width))
                    emit_prefetch(builder, builder.gep(wanted, [offset]), 2)
            with from_cache:
                # The hardware's own prefetching stops at the end of each memory page.
                for line in lines:
                    emit_prefetch(builder, builder.gep(weights_at, [_I64(_PREFETCH_BYTES + line)]), 3)
        steps = [(first, 0), (advance(first, quads, 4), width)]
        for taken in [steps] if _WINOGRAD else [steps[:1], steps[1:]]:
            weights = [[load(weights_at, offset + half, _SUMS) for _, offset in taken] for half in halves]
            for row in range(rows):
                a = [broadcast(load(inputs_at, 2 * GROUP * row, _I32)) for inputs_at, _ in taken]
                for total, b in zip(sums[row], weights, strict=True):
                    pairs = (
                        [(add_int16(a[0], b[1]), add_int16(a[1], b[0]))]
                        if uses_winograd[row]
                        else zip(a, b, strict=True)
                    )
                    for pair in pairs:
                        builder.store(_emit_dot(builder, builder.load(total), *pair), total)
    for row in range(rows):
        factor = broadcast(load(left_meta, 8 * row, ir.FloatType()))
        for total, half in zip(sums[row], halves, strict=True):
            integers = builder.load(total)
            if uses_winograd[row]:
                excess = broadcast(load(left_meta, 8 * row + 4, _I32)), load(right_meta, width + half, _SUMS)
                integers = builder.sub(integers, builder.add(*excess))
            scaled = builder.fmul(builder.sitofp(integers, _FLOATS), load(right_meta, half, _FLOATS))
            # An explicit FMA keeps LLVM from rounding differently for each height of tile.
            before = load(advance(addend, addend_stride, row), half, _FLOATS)
            added = emit_call(builder, f"llvm.fma.v{_LANES}f32", _FLOATS, scaled, factor, before)
            builder.store(added, place(advance(target, target_stride, row), half, _FLOATS), align=4)


def _emit_dot(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Adds to each lane of `total` the dot product of the two int16 in that lane of `a` and of `b`."""
    if _HAS_VNNI:
        return emit_call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _LANES}", _SUMS, total, a, b)
    name = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, emit_call(builder, name, _SUMS, builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)))


_matmul_tile = tile_intrinsic(_emit_tile, ROWS)
