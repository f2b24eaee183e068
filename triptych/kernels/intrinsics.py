"""What the compiled kernels are built from: raw memory, bfloat16, and one small matrix product."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_I32 = ir.IntType(32)
f32 = np.float32
# The tile of `accumulate`, which fits the vector registers.
LANES, TILE_ROWS = 16, 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4


@njit(inline="always")
def aligned(count: int, dtype: Any) -> np.ndarray:
    """An empty array that starts at a cache line. A vector that straddles two costs twice as much to load."""
    array = np.empty(count + 64, dtype)
    start = -np.int64(array.ctypes.data) % 64 // array.itemsize
    return array[start : start + count]


@njit(inline="always")
def address(array: np.ndarray, index: int) -> Any:
    """Of an element, counted as if the array were flat. `keep` the array for as long as this is in use."""
    return np.int64(array.ctypes.data) + index * array.itemsize


@intrinsic
def wide_vectors(typing: Any) -> Any:
    """Lets the calling function's loops use all of AVX-512's width. On Intel's CPUs, LLVM stops at half."""
    # llvmlite's own `add` takes no attribute with a value.
    return types.void(), lambda _, builder, *__: builder.function.attributes.update({'"prefer-vector-width"="512"'})


@intrinsic
def keep(typing: Any, arrays: Any) -> Any:
    """Numba frees an array after its last use, and the use of its address does not count."""
    return types.void(arrays), lambda *_: None


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), emit


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(value), emit


@intrinsic
def narrow(typing: Any, value: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like == types.float32:
            return args[0]
        # Round to nearest, ties to even.
        bits = builder.bitcast(args[0], _I32)
        bias = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, bias), _I32(16)), ir.IntType(16))

    return like(types.float32, like), emit


@njit(inline="always")
def exp_below_zero(x: Any) -> Any:
    """For x up to 0. Unlike the C library's, it vectorises."""
    power = (x if x > f32(-80) else f32(-80)) * f32(1.4426950408889634)
    whole = np.floor(power + f32(0.5))
    r = (power - whole) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * widen(np.uint16((np.int32(whole) + 127) << 7))


@njit(inline="always")
def sigmoid(x: Any) -> Any:
    small = exp_below_zero(-abs(x))
    return (f32(1) if x > 0 else small) / (f32(1) + small)


@intrinsic
def _larger(typing: Any, a: Any, b: Any) -> Any:
    """Numba's `max` minds NaN, and so does not vectorise."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit_call(builder, "llvm.maxnum.f32", ir.FloatType(), *args)
        result.fastmath.update({"nnan", "nsz"})
        return result

    return types.float32(types.float32, types.float32), emit


@njit(inline="always")
def greatest(at: int, count: int) -> Any:
    values, peak = pointer(at, f32(0)), f32(-1e30)
    for i in range(count):
        peak = _larger(peak, values[i])
    return peak


@njit(**OPTIONS)
def soften(at: int, count: int) -> Any:
    """The scores at an address become unnormalised weights. Returns their sum."""
    wide_vectors()
    scores, peak, total = pointer(at, f32(0)), greatest(at, count), f32(0)
    for i in range(count):
        scores[i] = exp_below_zero(scores[i] - peak)
        total += scores[i]
    return total


@njit(**OPTIONS)
def fill(at: int, count: int, value: float) -> None:
    """Numba's own assignment to a slice does not vectorise."""
    values = pointer(at, f32(0))
    for i in range(count):
        values[i] = value


@intrinsic
def prefetch(typing: Any, at: Any) -> Any:
    """Starts to load a cache line. The address need not be valid."""
    return types.void(types.int64), lambda _, builder, __, args: emit_prefetch(
        builder, builder.inttoptr(args[0], cgutils.voidptr_t)
    )


def emit_prefetch(builder: Any, place: Any) -> None:
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def accumulate(typing: Any, c: Any, a: Any, a_row: Any, a_step: Any, b: Any, steps: Any) -> Any:
    """c[r, :] += a[r * a_row + i * a_step] * b[i, :] for each i below `steps`, on addresses of float32.

    `c` has TILE_ROWS rows, and both it and `b` have LANES columns.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, whole = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        c, b = (builder.inttoptr(args[i], vector.as_pointer()) for i in (0, 4))
        a, (a_row, a_step) = builder.inttoptr(args[1], ir.FloatType().as_pointer()), args[2:4]
        places = [builder.gep(c, [whole(row)]) for row in range(TILE_ROWS)]
        sums = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        blank, first = ir.Constant(vector, ir.Undefined), ir.Constant(ir.VectorType(_I32, LANES), None)
        with cgutils.for_range(builder, args[5]) as loop:
            lanes = builder.load(builder.gep(b, [loop.index]), align=4)
            for row, total in enumerate(sums):
                at = builder.add(builder.mul(whole(row), a_row), builder.mul(loop.index, a_step))
                one = builder.insert_element(blank, builder.load(builder.gep(a, [at])), _I32(0))
                product = builder.fmul(builder.shuffle_vector(one, blank, first), lanes, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for place, total in zip(places, sums, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.void(*[types.int64] * 6), emit
