"""Two steps of a float32 matmul in vector registers: transposing an operand, and computing one output tile."""

from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from triptych.runtime.kernels.cpu.intrinsics import (
    OPTIONS,
    emit_broadcast,
    emit_call,
    f32,
    pointer,
    tile_intrinsic,
    to_f32,
    wide_vectors,
)

# A tile nearly fills the registers.
LANES, _VECTORS = (16, 4) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (8, 2)
ROWS, COLUMNS = 6, LANES * _VECTORS
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS, _FLOATS = ir.VectorType(_I32, LANES), ir.VectorType(ir.FloatType(), LANES)


@njit(inline="always")
def transpose(source: int, stride: int, count: int, target: int, target_stride: int, like: Any, size: int) -> None:
    """LANES rows of `count` elements of `size` bytes become `count` rows of LANES floats. Strides are in bytes."""
    step = 4 * LANES // size
    for first in range(0, count // step * step, step):
        _transpose(source + first * size, stride, target + first * target_stride, target_stride, like)
    for i in range(count // step * step, count):
        for lane in range(LANES):
            pointer(target + i * target_stride, f32(0))[lane] = to_f32(pointer(source + lane * stride, like)[i])


@intrinsic
def _transpose(typing: Any, source: Any, stride: Any, target: Any, target_stride: Any, like: Any) -> Any:
    """Transposes a square of 32-bit words, each of which is a float32 or two bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = [builder.load(_row_pointer(builder, args[0], args[1], row, _WORDS), align=2) for row in range(LANES)]
        # Each round swaps the off-diagonal quarters of all squares of one size.
        for side in (1 << bit for bit in range(LANES.bit_length() - 1)):
            upper = [LANES + lane - side if lane & side else lane for lane in range(LANES)]
            for row in (row for row in range(LANES) if not row & side):
                pair = rows[row], rows[row + side]
                rows[row] = builder.shuffle_vector(*pair, _WORDS(upper))
                rows[row + side] = builder.shuffle_vector(*pair, _WORDS([each + side for each in upper]))
        if like != types.float32:
            shift, high = _WORDS([16] * LANES), _WORDS([-(2**16)] * LANES)
            rows = [half for row in rows for half in (builder.shl(row, shift), builder.and_(row, high))]
        for number, row in enumerate(rows):
            builder.store(row, _row_pointer(builder, args[2], args[3], number, _WORDS), align=4)

    return types.void(*[types.int64] * 4, like), emit


@njit(**OPTIONS)
def matmul_tile(c: Any, a: Any, b: Any, rows: int, depth: int, add: bool) -> None:
    """c = a @ b, or with `add` c += a @ b, for up to ROWS rows of COLUMNS. Each is an address and its stride."""
    wide_vectors()
    _matmul_tile(rows, depth, int(add), *c, *a, *b)


def _emit_tile(
    builder: Any, rows: int, depth: Any, add: Any, c: Any, c_stride: Any, a: Any, a_stride: Any, b: Any, b_stride: Any
) -> None:
    def vectors(start: Any) -> list[Any]:
        return [builder.gep(start, [_I64(number)]) for number in range(_VECTORS)]

    pointers = [at for row in range(rows) for at in vectors(_row_pointer(builder, c, c_stride, row, _FLOATS))]
    sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in pointers]
    with builder.if_then(cgutils.is_true(builder, add)):
        for total, at in zip(sums, pointers, strict=True):
            builder.store(builder.load(at, align=4), total)
    with cgutils.for_range(builder, depth) as loop:
        lanes = [builder.load(at, align=4) for at in vectors(_row_pointer(builder, b, b_stride, loop.index, _FLOATS))]
        for row in range(rows):
            one = builder.load(builder.gep(_row_pointer(builder, a, a_stride, row, ir.FloatType()), [loop.index]))
            for total, each in zip(sums[row * _VECTORS :], lanes, strict=False):
                terms = emit_broadcast(builder, one, LANES), each, builder.load(total)
                builder.store(emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *terms), total)
    for total, at in zip(sums, pointers, strict=True):
        builder.store(builder.load(total), at, align=4)


def _row_pointer(builder: Any, start: Any, stride: Any, row: Any, element_type: Any) -> Any:
    offset = builder.mul(stride, _I64(row) if isinstance(row, int) else row)
    return builder.bitcast(builder.gep(builder.inttoptr(start, cgutils.voidptr_t), [offset]), element_type.as_pointer())


_matmul_tile = tile_intrinsic(_emit_tile, ROWS)
