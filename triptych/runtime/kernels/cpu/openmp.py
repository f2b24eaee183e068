"""Running compiled kernels on torch's own OpenMP threads, one at a time or as a whole program.

Numba's `parallel` would turn on nested teams, which slows torch's attention tenfold.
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

# What each thread runs. Its arguments are whole numbers, of which the first is how many rows there are.
# Two more lie before them, for `take` and `common`.
THREAD = types.void(types.CPointer(types.int64))
# A kernel's address, two zeros, and its arguments. It does not keep alive the tensors that they point to.
Call = list[int]

thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
barrier = types.ExternalFunction("GOMP_barrier", types.void())
_start_threads = ctypes.CDLL(None).GOMP_parallel


def call(kernel: Any, *args: int | Tensor) -> Call:
    return [kernel.address, 0, 0, *(arg if isinstance(arg, int) else arg.data_ptr() for arg in args)]


def run(call: Call) -> None:
    arguments = ctypes.byref((ctypes.c_int64 * len(call))(*call), 24)
    _start_threads(ctypes.c_void_p(call[0]), arguments, torch.get_num_threads(), 0)


class Program:
    """Calls that follow each other with no return to Python in between."""

    def __init__(self, calls: Sequence[Call]) -> None:
        width = max(map(len, calls))
        self._table = torch.tensor([each + [0] * (width - len(each)) for each in calls])
        self._call = call(_program_kernel(), len(calls), self._table, width)

    def run(self, rows: int) -> None:
        """On the first `rows` rows of the tensors that the calls were made for."""
        self._table.numpy()[:, 2:4] = 0, rows
        run(self._call)


def as_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


@njit(inline="always")
def from_bits(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@njit(inline="always")
def share(count: int) -> range:
    """This thread's part of `range(count)`."""
    return range(count * thread_number() // thread_count(), count * (thread_number() + 1) // thread_count())


@intrinsic
def take(typing: Any, args: Any) -> Any:
    """The next number, from 0, that no thread has taken in this call. A thread that is held up then takes fewer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.IntType(64)
        return builder.atomic_rmw("add", builder.gep(values[0], [whole(-1)]), whole(1), "monotonic")

    return types.int64(args), emit


@njit(inline="always")
def common(args: Any, size: int) -> tuple[Any, np.ndarray]:
    """The address of bytes that all threads of a call share, and an array to `keep` until after a last `barrier`."""
    memory = aligned(0 if thread_number() else size, np.uint8)
    if not thread_number():
        args[-2] = address(memory, 0)
    barrier()
    return args[-2], memory


@intrinsic
def _enter(typing: Any, kernel: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64).as_pointer()])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [builder.inttoptr(args[1], kind.args[0])])

    return types.void(types.int64, types.int64), emit


@cache
def _program_kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        for at in range(0, args[0] * args[2], args[2]):
            _enter(pointer(args[1], args[1])[at], args[1] + 8 * (at + 3))
            barrier()

    return kernel
