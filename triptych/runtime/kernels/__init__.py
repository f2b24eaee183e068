"""The networks' operations in three forms: `torch_ops`, `cpu.ops` in Numba, and `gpu.ops` in Triton.

`torch_ops` defines them and runs anywhere. The other two need each row's elements to be contiguous.
On an H100 or H200, most attention over prompts and images runs in `hopper` instead.
"""

import ctypes
import sys
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

_OPENMP_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


def _has_openmp() -> bool:
    """The CPU kernels run on torch's own threads. Its Linux wheels make their OpenMP library visible to the process."""
    return sys.platform == "linux" and all(hasattr(ctypes.CDLL(None), symbol) for symbol in _OPENMP_SYMBOLS)


HAS_CPU_KERNELS = _has_openmp()


def has_int16_kernels() -> bool:
    """The int16 matmuls also need AVX2. The other CPU kernels compile for any instruction set."""
    if not HAS_CPU_KERNELS:
        return False
    from triptych.runtime.kernels.cpu.int16_matmul import HAS_AVX2

    return HAS_AVX2


def on(tensor: torch.Tensor) -> ModuleType:
    """The fastest form of the operations for this tensor's device and dtype."""
    return _choose(tensor.device, tensor.dtype)


def before(layer: object, tensor: torch.Tensor) -> ModuleType:
    """Like `on`, for a norm or an activation whose result only `layer` reads. If that takes `Fp8Rows`, it gets them."""
    return _fp8_ops() if getattr(layer, "takes_fp8_rows", False) else on(tensor)


@cache
def _fp8_ops() -> ModuleType:
    return import_module(f"{__name__}.gpu.quantize")


@cache
def _choose(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if device.type == "cuda":
        return import_module(f"{__name__}.gpu.ops")
    if device.type == "cpu" and HAS_CPU_KERNELS and dtype in (torch.float32, torch.bfloat16):
        return import_module(f"{__name__}.cpu.ops")
    return import_module(f"{__name__}.torch_ops")
