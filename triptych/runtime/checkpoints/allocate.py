"""Networks whose parameters are allocated on their device, and left for a checkpoint to fill."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from triptych.runtime.devices.device import Device
from triptych.runtime.devices.memory import check_memory
from triptych.runtime.fp8 import FP8

M = TypeVar("M", bound=nn.Module)


def allocate(build: Callable[[], M], device: Device) -> M:
    """Buffers keep their values and dtypes, and FP8 parameters their dtype.

    A layer that sets `keeps_float32` gets float32 parameters.
    """
    with register_module_parameter_registration_hook(_on_meta):
        network = build()
    if not device.is_gpu:
        check_memory(sum(parameter.numel() for parameter in network.parameters()) * device.dtype.itemsize)
    for layer in network.modules():
        layer_dtype = torch.float32 if getattr(layer, "keeps_float32", False) else device.dtype
        for name, unset in list(layer.named_parameters(recurse=False)):
            dtype = FP8 if unset.dtype == FP8 else layer_dtype
            setattr(layer, name, nn.Parameter(torch.empty_like(unset, dtype=dtype, device=device.torch), False))
    return network.to(device.torch).eval()


def _on_meta(_layer: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    """Moves a new parameter to the meta device, so that the layer's initialisation of it costs nothing."""
    return nn.Parameter(parameter.data.to("meta"), requires_grad=False)
