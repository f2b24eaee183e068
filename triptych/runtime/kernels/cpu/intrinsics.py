"""Building blocks of the CPU kernels: raw memory, bfloat16, and pieces of LLVM vector code."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# A kernel's `like` is a scalar whose type says how elements are stored. Numba lacks bfloat16, so that is uint16.
LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_I32 = ir.IntType(32)
f32 = np.float32


@njit(inline="always")
def aligned(count: int, dtype: Any) -> np.ndarray:
    """An empty array that starts at a cache line. A vector that straddles two costs twice as much to load."""
    array = np.empty(count + 64, dtype)
    start = -np.int64(array.ctypes.data) % 64 // array.itemsize
    return array[start : start + count]


@njit(inline="always")
def address(array: np.ndarray, index: int) -> Any:
    """Returns the address of an element of the flattened array. `keep_alive` the array while it is in use."""
    return np.int64(array.ctypes.data) + index * array.itemsize


@intrinsic
def wide_vectors(typing: Any) -> Any:
    """Lets the calling function's loops use all of AVX-512's width. On Intel's CPUs, LLVM stops at half."""
    # llvmlite's own `add` takes no attribute with a value.
    return types.void(), lambda _, builder, *__: builder.function.attributes.update({'"prefer-vector-width"="512"'})


@intrinsic
def keep_alive(typing: Any, arrays: Any) -> Any:
    """Numba frees an array after its last use, and the use of its address does not count."""
    return types.void(arrays), lambda *_: None


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), emit


@intrinsic
def to_f32(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(value), emit


@intrinsic
def from_f32(typing: Any, value: Any, like: Any) -> Any:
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
    """Computes exp(x) for x <= 0. Unlike the C library's exp, it vectorises."""
    power = (x if x > f32(-80) else f32(-80)) * f32(1.4426950408889634)
    exponent = np.floor(power + f32(0.5))
    r = (power - exponent) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * to_f32(np.uint16((np.int32(exponent) + 127) << 7))


@njit(inline="always")
def sigmoid(x: Any) -> Any:
    small = exp_below_zero(-abs(x))
    return (f32(1) if x > 0 else small) / (f32(1) + small)


@intrinsic
def _fast_max(typing: Any, a: Any, b: Any) -> Any:
    """Numba's `max` handles NaN, and so does not vectorise."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit_call(builder, "llvm.maxnum.f32", ir.FloatType(), *args)
        result.fastmath.update({"nnan", "nsz"})
        return result

    return types.float32(types.float32, types.float32), emit


@njit(inline="always")
def row_max(at: int, count: int) -> Any:
    values = pointer(at, f32(0))
    peak = f32(-1e30)
    for i in range(count):
        peak = _fast_max(peak, values[i])
    return peak


@njit(**OPTIONS)
def fill(at: int, count: int, value: float) -> None:
    """Numba's own assignment to a slice does not vectorise."""
    values = pointer(at, f32(0))
    for i in range(count):
        values[i] = value


@intrinsic
def prefetch(typing: Any, at: Any) -> Any:
    """Starts to load a line into the L2 cache. The address need not be valid."""
    return types.void(types.int64), lambda _, builder, __, args: emit_prefetch(
        builder, builder.inttoptr(args[0], cgutils.voidptr_t), 2
    )


def emit_prefetch(builder: Any, place: Any, locality: int) -> None:
    """A `locality` of 3 means the L1 cache, and 2 the L2 cache."""
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(locality), _I32(1))


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = ir.Constant(ir.VectorType(_I32, lanes), None)
    return builder.shuffle_vector(builder.insert_element(blank, value, _I32(0)), blank, first)


def tile_intrinsic(emit_tile: Callable[..., None], max_rows: int) -> Any:
    """Returns a function of `(rows, *integers)` for kernels to call, with unrolled code for each number of rows.

    `emit_tile(builder, rows, *integers)` emits the code for one number of rows, from 1 to `max_rows`.
    """

    @intrinsic
    def tile(typing: Any, *argument_types: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            rows, *integers = cgutils.unpack_tuple(builder, args[0])
            end = builder.append_basic_block()
            switch = builder.switch(rows, end)
            for count in range(1, max_rows + 1):
                case = builder.append_basic_block()
                switch.add_case(rows.type(count), case)
                builder.position_at_end(case)
                emit_tile(builder, count, *integers)
                builder.branch(end)
            builder.position_at_end(end)

        return types.void(types.StarArgTuple.from_types(argument_types)), emit

    return tile
