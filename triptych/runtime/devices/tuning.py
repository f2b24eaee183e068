"""Faster linear layers for a CPU, which are swapped into a loaded network from outside."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.runtime import kernels
from triptych.runtime.devices.device import Device, cpu_has_bfloat16
from triptych.runtime.kernels import torch_ops

_ROW_STEP = 16
_KEEP_BOTH_LAYOUTS_BYTES = 2**30


class PackedLinear(nn.Module):
    """A linear layer kept in oneDNN's blocked layout, which `F.linear` would rebuild on every call."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, rows)
        self.offset = None if linear.bias is None else linear.bias.data
        self.gelu = False

    def forward(self, x: Tensor) -> Tensor:
        # oneDNN compiles and keeps a kernel for each number of rows, so round that up.
        if x.dim() == 2 and len(x) > _ROW_STEP and len(x) % _ROW_STEP:
            return self.forward(F.pad(x, (0, 0, 0, -len(x) % _ROW_STEP)))[: len(x)]
        activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if self.gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.offset, *activation)


class WideningLinear(nn.Module):
    """bfloat16 weights, widened as they are read. For a few rows this runs at the speed of memory on any CPU."""

    def __init__(self, linear: nn.Linear, packed: PackedLinear | None) -> None:
        super().__init__()
        self.narrow, self.packed = linear.weight.data, packed
        self.offset = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.data.float()
        self.kernel_rows = 2 if packed else 32

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 2 and len(x) <= self.kernel_rows:
            return kernels.on(x).linear(x, self.narrow, self.offset)
        return self.packed(x) if self.packed else torch_ops.linear(x, self.narrow, self.offset)

    def call(self, x: Tensor, out: Tensor) -> list[int]:
        return kernels.on(x).linear_call(x, self.narrow, self.offset, out)


def pack_linears(network: nn.Module, device: Device, rows: int) -> None:
    """On a CPU, swap each linear layer for a faster one. `rows` is the usual number of input rows."""
    if device.torch.type != "cpu" or device.dtype == torch.float16:
        return
    narrow = device.dtype == torch.bfloat16
    can_pack = torch.backends.mkldnn.is_available() and (cpu_has_bfloat16() or not narrow)
    small = sum(parameter.nbytes for parameter in network.parameters()) <= _KEEP_BOTH_LAYOUTS_BYTES
    widen = narrow and (not can_pack or (small and rows <= _ROW_STEP and kernels.HAS_CPU_KERNELS))
    for name in [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]:
        linear: Any = network.get_submodule(name)
        if device.fixed_point:
            from triptych.runtime.kernels.cpu.int16_linear import Int16Linear

            network.set_submodule(name, Int16Linear(linear))
        else:
            packed = PackedLinear(linear, rows) if can_pack else None
            network.set_submodule(name, WideningLinear(linear, packed) if widen else packed or linear)
