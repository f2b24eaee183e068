"""Faster linear layers for a CPU, which are swapped into a loaded network from outside."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.runtime import kernels, torch_private
from triptych.runtime.devices.device import Device, cpu_has_bfloat16
from triptych.runtime.kernels import torch_ops

_ROW_STEP = 16
_KEEP_BOTH_LAYOUTS_BYTES = 2**30


class PackedLinear(nn.Module):
    """A linear layer kept in oneDNN's blocked layout, which `F.linear` would rebuild on every call."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.packed = torch_private.onednn_pack(linear.weight.data, rows)
        self.bias = None if linear.bias is None else linear.bias.data
        self.gelu = False

    def forward(self, x: Tensor) -> Tensor:
        # oneDNN compiles and keeps a kernel for each number of rows, so round that up.
        if x.dim() == 2 and len(x) > _ROW_STEP and len(x) % _ROW_STEP:
            return self.forward(F.pad(x, (0, 0, 0, -len(x) % _ROW_STEP)))[: len(x)]
        return torch_private.onednn_linear(x, self.packed, self.bias, self.gelu)


class UpcastLinear(nn.Module):
    """Converts bfloat16 weights to float32 as it reads them. For a few rows, that runs at the memory's speed."""

    def __init__(self, linear: nn.Linear, packed: PackedLinear | None) -> None:
        super().__init__()
        self.weight_bfloat16 = linear.weight.data
        self.packed = packed
        self.bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.data.float()
        # The CPU kernel is the fastest path for up to this many rows.
        self.kernel_rows = 2 if packed else 32

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 2 and len(x) <= self.kernel_rows:
            return kernels.on(x).linear(x, self.weight_bfloat16, self.bias)
        return self.packed(x) if self.packed else torch_ops.linear(x, self.weight_bfloat16, self.bias)

    def call(self, x: Tensor, out: Tensor) -> list[int]:
        return kernels.on(x).linear_call(x, self.weight_bfloat16, self.bias, out)


def pack_linears(network: nn.Module, device: Device, rows: int) -> None:
    """On a CPU, swap each linear layer for a faster one. `rows` is the usual number of input rows."""
    if device.torch.type != "cpu" or device.dtype == torch.float16:
        return
    is_bfloat16 = device.dtype == torch.bfloat16
    can_pack = torch.backends.mkldnn.is_available() and (cpu_has_bfloat16() or not is_bfloat16)
    keeps_both_layouts = sum(parameter.nbytes for parameter in network.parameters()) <= _KEEP_BOTH_LAYOUTS_BYTES
    upcast = is_bfloat16 and (not can_pack or (keeps_both_layouts and rows <= _ROW_STEP and kernels.HAS_CPU_KERNELS))
    for name in [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]:
        linear: Any = network.get_submodule(name)
        if device.fixed_point:
            from triptych.runtime.kernels.cpu.int16_linear import Int16Linear

            network.set_submodule(name, Int16Linear(linear))
            continue
        packed = PackedLinear(linear, rows) if can_pack else None
        if upcast:
            network.set_submodule(name, UpcastLinear(linear, packed))
        elif packed:
            network.set_submodule(name, packed)
