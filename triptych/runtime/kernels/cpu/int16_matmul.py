"""Matrix products in 16-bit integers, for x86 CPUs, whose vectors multiply twice as many of them as floats.

Both factors are cut into blocks of `BLOCK` inputs, and each block is scaled to a length just under 2**15.5. By
Cauchy-Schwarz, a block's dot product then fits 32 bits. Blocks are added up in float32. Rounding moves a block by about
0.01% of its length, and bfloat16's by about 0.17%.

A block is read in quads of inputs: a pair from its first half, and the pair at that place in its second. Its notes are
two words, its scale and the dot product of its halves. A left factor is [blocks, rows, BLOCK], with notes [blocks,
rows, 2]. A right factor is in panels of `COLUMNS` outputs: [panels, quads, 2, COLUMNS, 2], with notes [panels, blocks,
2, COLUMNS].
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from triptych.runtime.kernels.cpu.intrinsics import (
    OPTIONS,
    address,
    each_case,
    emit_call,
    emit_prefetch,
    emit_spread,
    f32,
    pointer,
    wide_vectors,
    widen,
)

# Numba's view, not the CPU's: on some virtual machines it leaves AVX out, and LLVM would then abort on `multiply`.
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_AVX2 = "+avx2" in _FEATURES
# The tile of `multiply` fills the vector registers: two for each row.
_LANES, ROWS = (16, 12) if "+avx512bw" in _FEATURES else (8, 6)
COLUMNS, BLOCK = 2 * _LANES, 256
_HAS_VNNI = ("+avx512vnni" if _LANES == 16 else "+avxvnni") in _FEATURES
# AMD's cores, which alone have SSE4a, have two vector units that only add. Winograd's identity gives them work:
# a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. In integers it is exact, as long as those sums fit 16 bits.
_WINOGRAD = _LANES == 16 and _HAS_VNNI and "+sse4a" in _FEATURES
_LENGTH, _LARGEST = 46_300, 16_383 if _WINOGRAD else 32_767
_NEAR_BYTES = 2048
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SUMS, _FLOATS = ir.VectorType(_I32, _LANES), ir.VectorType(ir.FloatType(), _LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * _LANES)


@njit(inline="always")
def quads_in(count: int) -> int:
    return (count + 3) // 4


@njit(inline="always")
def round_block(source: Any, count: int, target: Any, notes: Any, squares: Any, peak: Any, like: Any) -> None:
    """`quantise`, given upper bounds on the sum of the block's squares and on the largest of them."""
    values, whole, half, product = pointer(source, like), pointer(target, np.int16(0)), 2 * quads_in(count), np.int32(0)
    inverse = f32(_LENGTH) / np.sqrt(squares + max(peak * f32((_LENGTH / _LARGEST) ** 2) - squares, f32(1e-30)))
    for i in range(count):
        whole[i] = np.int16(np.rint(widen(values[i]) * inverse))
    for i in range(count, 2 * half):
        whole[i] = 0
    for i in range(half if _WINOGRAD else 0):
        product = np.int32(product + np.int32(whole[i]) * np.int32(whole[half + i]))
    pointer(notes, f32(0))[0], pointer(notes, np.int32(0))[1] = f32(1) / inverse, product


@njit(inline="always")
def _quantise(source: Any, count: int, target: Any, notes: Any, like: Any) -> None:
    values, squares, peak = pointer(source, like), f32(0), np.int32(0)
    for i in range(count):
        square = widen(values[i]) * widen(values[i])
        # Positive floats sort as their bits do, and only a maximum of integers vectorises.
        squares, peak = squares + square, max(peak, f32(square).view(np.int32))
    round_block(source, count, target, notes, squares, np.int32(peak).view(f32), like)


@njit(**OPTIONS)
def quantise(source: Any, count: int, target: Any, notes: Any, like: Any) -> None:
    """One block, from address to address, padded to whole quads."""
    wide_vectors()
    # Loops of a known length unroll.
    if count == BLOCK:
        _quantise(source, BLOCK, target, notes, like)
    elif count == 64:
        _quantise(source, 64, target, notes, like)
    else:
        _quantise(source, count, target, notes, like)


@njit(**OPTIONS)
def pack_panel(source: Any, outputs: int, stride: int, inputs: int, panel: Any, notes: Any, like: Any) -> None:
    """From `outputs` rows, `stride` bytes apart. Further columns of the panel become zero."""
    block, size = np.zeros(BLOCK // 2 + 2, np.int32), np.array([like]).itemsize
    pairs, words = pointer(panel, np.int32(0)), pointer(notes, np.int32(0))
    for column in range(COLUMNS):
        for first in range(0, inputs, BLOCK):
            count, at = min(inputs - first, BLOCK), source + min(column, outputs - 1) * stride + first * size
            quantise(at, count, address(block, 0), address(block, BLOCK // 2), like)
            note, quads = first // BLOCK * 2 * COLUMNS + column, quads_in(count)
            words[note], words[note + COLUMNS] = block[-2] if column < outputs else 0, block[-1]
            for quad in range(quads):
                place = (first // 2 + 2 * quad) * COLUMNS + column
                pairs[place], pairs[place + COLUMNS] = block[quad], block[quads + quad]


@njit(**OPTIONS)
def multiply(target: Any, addend: Any, rows: int, left: Any, right: Any, quads: int, ahead: Any) -> None:
    """Up to ROWS rows of COLUMNS floats become one block's product plus `addend`, which may be they themselves.

    `target` and `addend` are an address and the bytes between rows. A factor is its address and that of its notes.
    Meanwhile it can fetch from memory: `ahead` is (0, 0), or an address and the bytes for a quad, up to 8 * COLUMNS.
    """
    wide_vectors()
    _multiply(rows, quads, *target, *addend, *left, *right, *ahead)


@intrinsic
def _multiply(typing: Any, *given: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, *rest = cgutils.unpack_tuple(builder, args[0])
        for count in each_case(builder, rows, ROWS):
            _emit_tile(builder, count, *rest)

    return types.void(types.StarArgTuple.from_types(given)), emit


def _emit_tile(
    builder: Any, rows: int, quads: Any, target: Any, target_stride: Any, addend: Any, addend_stride: Any,
    left: Any, left_notes: Any, right: Any, right_notes: Any, ahead: Any, ahead_step: Any,
) -> None:  # fmt: skip
    def moved(address: Any, count: Any, size: int) -> Any:
        return builder.gep(address, [builder.mul(count, _I64(size))])

    def place(address: Any, offset: int, kind: Any) -> Any:
        return builder.bitcast(builder.gep(address, [_I64(offset)]), kind.as_pointer())

    def load(address: Any, offset: int, kind: Any) -> Any:
        return builder.load(place(address, offset, kind), align=2)

    def spread(value: Any) -> Any:
        return emit_spread(builder, value, _LANES)

    def plus(a: Any, b: Any) -> Any:
        return builder.bitcast(builder.add(builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)), _SUMS)

    target, addend, left, left_notes, right, right_notes, ahead = (
        builder.inttoptr(each, cgutils.voidptr_t)
        for each in (target, addend, left, left_notes, right, right_notes, ahead)
    )
    width, halves, lines = 4 * COLUMNS, range(0, 4 * COLUMNS, 4 * _LANES), range(0, 8 * COLUMNS, 64)
    # With two rows of three, the units that multiply and those that add have as much to do.
    crossed = [_WINOGRAD and row % 3 < 2 for row in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, _SUMS(None)) for _ in halves] for _ in range(rows)]
    with cgutils.for_range(builder, quads) as loop:
        weights_at, first = moved(right, loop.index, 2 * width), moved(left, loop.index, 4)
        with builder.if_else(cgutils.is_true(builder, ahead_step)) as (from_memory, from_cache):
            with from_memory:
                wanted = builder.gep(ahead, [builder.mul(loop.index, ahead_step)])
                for line in lines:
                    offset = builder.udiv(builder.mul(ahead_step, _I64(line)), _I64(2 * width))
                    emit_prefetch(builder, builder.gep(wanted, [offset]), 2)
            with from_cache:
                # The hardware's own prefetching stops at each page's end.
                for line in lines:
                    emit_prefetch(builder, builder.gep(weights_at, [_I64(_NEAR_BYTES + line)]), 3)
        steps = [(first, 0), (moved(first, quads, 4), width)]
        for taken in [steps] if _WINOGRAD else [steps[:1], steps[1:]]:
            weights = [[load(weights_at, offset + half, _SUMS) for _, offset in taken] for half in halves]
            for row in range(rows):
                a = [spread(load(inputs_at, 2 * BLOCK * row, _I32)) for inputs_at, _ in taken]
                for total, b in zip(sums[row], weights, strict=True):
                    for pair in [(plus(a[0], b[1]), plus(a[1], b[0]))] if crossed[row] else zip(a, b, strict=True):
                        builder.store(_add_products(builder, builder.load(total), *pair), total)
    for row in range(rows):
        factor = spread(load(left_notes, 8 * row, ir.FloatType()))
        for total, half in zip(sums[row], halves, strict=True):
            whole = builder.load(total)
            if crossed[row]:
                excess = spread(load(left_notes, 8 * row + 4, _I32)), load(right_notes, width + half, _SUMS)
                whole = builder.sub(whole, builder.add(*excess))
            scaled = builder.fmul(builder.sitofp(whole, _FLOATS), load(right_notes, half, _FLOATS))
            # As one operation, which LLVM cannot regroup in another way for each height of tile.
            before = load(moved(addend, addend_stride, row), half, _FLOATS)
            added = emit_call(builder, f"llvm.fma.v{_LANES}f32", _FLOATS, scaled, factor, before)
            builder.store(added, place(moved(target, target_stride, row), half, _FLOATS), align=4)


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and `b` holds two integers."""
    if _HAS_VNNI:
        return emit_call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _LANES}", _SUMS, total, a, b)
    name = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, emit_call(builder, name, _SUMS, builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)))
