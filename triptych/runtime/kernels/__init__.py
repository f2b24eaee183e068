"""The networks' operations, three times over: `plain` in torch, `compiled` for CPUs, and `fused` for CUDA.

`plain` defines them and runs anywhere. The others need each row's elements to be contiguous.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

# The compiled kernels borrow torch's OpenMP threads in a way that holds on Linux.
HAS_CPU_KERNELS = sys.platform == "linux"


def on(tensor: torch.Tensor) -> ModuleType:
    return _choose(tensor.device, tensor.dtype)


@cache
def _choose(device: torch.device, dtype: torch.dtype) -> ModuleType:
    compiled = device.type == "cpu" and HAS_CPU_KERNELS and dtype in (torch.float32, torch.bfloat16)
    return import_module(f"{__name__}.{'gpu.ops' if device.type == 'cuda' else 'cpu.ops' if compiled else 'torch_ops'}")
