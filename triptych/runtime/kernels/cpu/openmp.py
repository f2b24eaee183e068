"""Runs CPU kernels on torch's own OpenMP threads, one at a time or as a whole program.

Numba's `parallel` would turn on nested thread teams, which slows torch's attention tenfold.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic
from torch import Tensor

from triptych.runtime.kernels.cpu.intrinsics import OPTIONS, address, aligned, pointer

# Every thread runs the kernel on one array of int64 arguments, of which the first is the number of rows.
# Two more words lie before that array: args[-1] is for `next_task`, and args[-2] is for `shared_buffer`.
KERNEL_SIGNATURE = types.void(types.CPointer(types.int64))
# A call is a kernel's address, those two words, and its arguments. It does not keep their tensors alive.
Call = list[int]

thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
barrier = types.ExternalFunction("GOMP_barrier", types.void())
_gomp_parallel = ctypes.CDLL(None).GOMP_parallel


def call(kernel: Any, *args: int | Tensor) -> Call:
    return [kernel.address, 0, 0, *(arg if isinstance(arg, int) else arg.data_ptr() for arg in args)]


def run(call: Call) -> None:
    arguments = ctypes.byref((ctypes.c_int64 * len(call))(*call), 24)  # They start at the fourth word.
    _gomp_parallel(ctypes.c_void_p(call[0]), arguments, torch.get_num_threads(), 0)


class Program:
    """A list of calls that run in order, with no return to Python between them."""

    def __init__(self, calls: Sequence[Call]) -> None:
        width = max(map(len, calls))
        self._table = torch.tensor([each + [0] * (width - len(each)) for each in calls])
        self._call = call(_program_kernel(), len(calls), self._table, width)

    def run(self, rows: int) -> None:
        """Runs every call on the first `rows` rows of its tensors, after resetting its task counter."""
        self._table.numpy()[:, 2:4] = 0, rows
        run(self._call)


def as_bits(value: float) -> int:
    """Arguments are integers, so a float travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@njit(inline="always")
def from_bits(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@njit(inline="always")
def thread_range(count: int) -> range:
    """This thread's part of `range(count)`."""
    return range(count * thread_number() // thread_count(), count * (thread_number() + 1) // thread_count())


@intrinsic
def next_task(typing: Any, args: Any) -> Any:
    """Returns the next task number, from 0, that no thread has taken. A delayed thread thus takes fewer tasks."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int64 = ir.IntType(64)
        return builder.atomic_rmw("add", builder.gep(values[0], [int64(-1)]), int64(1), "monotonic")

    return types.int64(args), emit


@njit(inline="always")
def shared_buffer(args: Any, size: int) -> tuple[Any, np.ndarray]:
    """Returns the address of bytes that all threads share, and an array to `keep_alive` past the last `barrier`."""
    memory = aligned(0 if thread_number() else size, np.uint8)
    if not thread_number():
        args[-2] = address(memory, 0)
    barrier()
    return args[-2], memory


@intrinsic
def _call_kernel(typing: Any, kernel: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64).as_pointer()])
        builder.call(
            builder.inttoptr(args[0], function_type.as_pointer()), [builder.inttoptr(args[1], function_type.args[0])]
        )

    return types.void(types.int64, types.int64), emit


@cache
def _program_kernel() -> Any:
    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        for at in range(0, args[0] * args[2], args[2]):
            _call_kernel(pointer(args[1], args[1])[at], args[1] + 8 * (at + 3))
            barrier()

    return kernel
