"""Fused operations. `plain` has them in torch for any device, and `fused` has the same ones in Triton for CUDA."""

from types import ModuleType

from torch import Tensor

from triptych.kernels import plain


def on(tensor: Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return plain
    from triptych.kernels import fused

    return fused
