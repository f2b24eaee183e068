"""Compiles and launches a kernel through cuda-bindings, which torch's CUDA wheels bring along with NVRTC."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from triptych.runtime.devices.cuda_status import checked

_OPTIONS = [b"--gpu-architecture=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]
_TENSOR_MAP_BYTES = 128


def compile_source(source: str) -> tuple[bytes, str]:
    """Returns the cubin, and the compiler's report. It needs no GPU."""
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if status.value:
            raise RuntimeError(f"NVRTC failed with {status.name}: {report}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A kernel on the current GPU."""

    def __init__(self, source: str, name: str, threads: int, shared_bytes: int) -> None:
        self._threads = threads
        self._shared_bytes = shared_bytes
        module = checked(driver.cuModuleLoadData(compile_source(source)[0]))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def launch(self, blocks: int, arguments: Sequence[Any]) -> None:
        """Queues it on torch's current stream. The arguments are ctypes values."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream().cuda_stream
        shape = (blocks, 1, 1, self._threads, 1, 1)
        checked(
            driver.cuLaunchKernel(self._function, *shape, self._shared_bytes, stream, ctypes.addressof(addresses), 0)
        )


def tensor_map(tensor: Tensor, box: tuple[int, int, int]) -> bytes:
    """Describes a 3D tensor of 16-bit values to TMA. A copy brings one `box`, whose rows have 16, 32 or 64 values."""
    return _encode(tensor.data_ptr(), tensor.shape, tensor.stride(), box)


@lru_cache(1024)
def _encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, int, int]) -> bytes:
    """CUDA lists the innermost axis first, and gives no stride for it."""
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(2 * stride) for stride in reversed(strides[:2])],
        [driver.cuuint32_t(size) for size in reversed(box)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[2]}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), _TENSOR_MAP_BYTES)
