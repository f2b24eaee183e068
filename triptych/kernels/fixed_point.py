"""Matrix products in 16-bit integers, for x86 CPUs, whose vectors multiply twice as many of them as floats.

Both factors are cut into blocks of `BLOCK` inputs, and each block is scaled to a length just under 2**15.5. By
Cauchy-Schwarz, a block's dot product then fits 32 bits. Blocks are added up in float32. Rounding moves a block by about
0.01% of its length, and bfloat16's by about 0.17%.

A left factor is [blocks, rows, BLOCK], with scales [blocks, rows]. A right factor is in panels of `COLUMNS` outputs:
[panels, pairs of inputs, COLUMNS, 2], with scales [panels, blocks, COLUMNS].
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from triptych.kernels.intrinsics import OPTIONS, address, emit_call, emit_prefetch, f32, pointer, wide_vectors, widen

# Numba's view, not the CPU's: on some virtual machines it leaves AVX out, and LLVM would then abort on `multiply`.
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_AVX2 = "+avx2" in _FEATURES
# The tile of `multiply` fills the vector registers: two for each row.
_LANES, ROWS = (16, 12) if "+avx512bw" in _FEATURES else (8, 6)
COLUMNS, BLOCK = 2 * _LANES, 256
_LENGTH, _LARGEST = 46_300, 32_767
_AHEAD_BYTES = 2048
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SUMS, _FLOATS = ir.VectorType(_I32, _LANES), ir.VectorType(ir.FloatType(), _LANES)


@njit(**OPTIONS)
def quantise(source: Any, count: int, target: Any, like: Any) -> float:
    """One block, from address to address, padded to whole pairs. Returns its scale."""
    wide_vectors()
    values, whole, squares, peak = pointer(source, like), pointer(target, np.int16(0)), f32(1e-30), np.int32(0)
    for i in range(count):
        square = widen(values[i]) * widen(values[i])
        # Positive floats sort as their bits do, and only a maximum of integers vectorises.
        squares, peak = squares + square, max(peak, f32(square).view(np.int32))
    inverse = min(f32(_LENGTH) / np.sqrt(squares), f32(_LARGEST) / np.sqrt(np.int32(peak).view(f32) + f32(1e-30)))
    for i in range(count):
        whole[i] = np.int16(np.rint(widen(values[i]) * inverse))
    if count % 2:
        whole[count] = 0
    return f32(1) / inverse


@njit(**OPTIONS)
def pack_panel(source: Any, outputs: int, stride: int, inputs: int, panel: Any, scales: Any, like: Any) -> None:
    """From `outputs` rows, `stride` bytes apart. Further columns of the panel become zero."""
    block, size = np.zeros(BLOCK // 2, np.int32), np.array([like]).itemsize
    pairs, factors = pointer(panel, np.int32(0)), pointer(scales, f32(0))
    for column in range(COLUMNS):
        for first in range(0, inputs, BLOCK):
            count, at = min(inputs - first, BLOCK), source + min(column, outputs - 1) * stride + first * size
            scale = quantise(at, count, address(block, 0), like)
            factors[first // BLOCK * COLUMNS + column] = scale if column < outputs else 0
            for pair in range((count + 1) // 2):
                pairs[(first // 2 + pair) * COLUMNS + column] = block[pair]


@intrinsic
def multiply(
    typing: Any,
    tile: Any,
    stride: Any,
    rows: Any,
    left: Any,
    left_scales: Any,
    right: Any,
    right_scales: Any,
    pairs: Any,
) -> Any:
    """Adds one block's product to up to ROWS rows of COLUMNS floats, which lie `stride` bytes apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        end = builder.append_basic_block()
        switch = builder.switch(args[2], end)
        for count in range(1, ROWS + 1):
            switch.add_case(_I64(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_tile(builder, count, *args[:2], *args[3:])
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(*[types.int64] * 8), emit


def _emit_tile(
    builder: Any, rows: int, tile: Any, stride: Any, left: Any, left_scales: Any, right: Any, scales: Any, pairs: Any
) -> None:
    def place(address: Any, offset: int, kind: Any) -> Any:
        return builder.bitcast(builder.gep(address, [_I64(offset)]), kind.as_pointer())

    def load(address: Any, offset: int, kind: Any) -> Any:
        return builder.load(place(address, offset, kind), align=2)

    def spread(value: Any) -> Any:
        blank = ir.Constant(ir.VectorType(value.type, _LANES), ir.Undefined)
        return builder.shuffle_vector(builder.insert_element(blank, value, _I32(0)), blank, _SUMS(None))

    tile, left, left_scales, right, scales = (
        builder.inttoptr(each, cgutils.voidptr_t) for each in (tile, left, left_scales, right, scales)
    )
    halves = range(0, 4 * COLUMNS, 4 * _LANES)
    sums = [[cgutils.alloca_once_value(builder, _SUMS(None)) for _ in halves] for _ in range(rows)]
    with cgutils.for_range(builder, pairs) as loop:
        weights_at = builder.gep(right, [builder.mul(loop.index, _I64(4 * COLUMNS))])
        inputs_at = builder.gep(left, [builder.mul(loop.index, _I64(4))])
        # The hardware's own prefetching stops at each page's end.
        for line in range(0, 4 * COLUMNS, 64):
            emit_prefetch(builder, place(weights_at, _AHEAD_BYTES + line, ir.IntType(8)))
        weights = [load(weights_at, half, _SUMS) for half in halves]
        for row in range(rows):
            pair = spread(load(inputs_at, 2 * BLOCK * row, _I32))
            for total, weight in zip(sums[row], weights, strict=True):
                builder.store(_add_products(builder, builder.load(total), pair, weight), total)
    for row in range(rows):
        row_at = builder.gep(tile, [builder.mul(stride, _I64(row))])
        factor = load(left_scales, 4 * row, ir.FloatType())
        for total, half in zip(sums[row], halves, strict=True):
            scaled = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), load(scales, half, _FLOATS))
            product = builder.fmul(scaled, spread(factor), flags=["contract"])
            added = builder.fadd(load(row_at, half, _FLOATS), product, flags=["contract"])
            builder.store(added, place(row_at, half, _FLOATS), align=4)


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and `b` holds two integers."""
    if ("+avx512vnni" if _LANES == 16 else "+avxvnni") in _FEATURES:
        return emit_call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _LANES}", _SUMS, total, a, b)
    name = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    halves = ir.VectorType(ir.IntType(16), 2 * _LANES)
    return builder.add(total, emit_call(builder, name, _SUMS, builder.bitcast(a, halves), builder.bitcast(b, halves)))
