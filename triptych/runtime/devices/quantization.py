"""`quantization: fp8`, which swaps a loaded network's linear layers for ones whose matmuls take FP8 on both sides."""

import torch
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.runtime import kernels, torch_private
from triptych.runtime.checkpoints.fp8_format import FP8_CAPABILITY
from triptych.runtime.devices.device import Device
from triptych.runtime.fp8 import Fp8Linear, Fp8Rows, quantize_rows

# cuBLAS takes FP8 matrices only if their sides are multiples of this.
_ALIGNMENT = 16
# A narrower layer is a gate or a router. It costs nothing, and its errors would change which experts run.
_MIN_OUTPUTS = 32


class W8A8Linear(nn.Module):
    """The weight has a scale for each row, and the input gets one for each token."""

    takes_fp8_rows = True

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.scales = scales.view(1, -1)
        self.bias = bias

    def forward(self, x: Tensor | Fp8Rows) -> Tensor:
        if isinstance(x, Fp8Rows):
            return torch_private.scaled_mm(x.values, self.weight.T, x.scales, self.scales, self.bias, x.dtype)
        rows = kernels.before(self, x).quantize_rows(x.reshape(-1, x.shape[-1]).contiguous())
        return self.forward(rows).view(*x.shape[:-1], -1)


class EmulatedW8A8Linear(nn.Module):
    """Rounds as `W8A8Linear` does, and multiplies in the network's dtype. It shows the error, and saves nothing."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        linear.weight.data.copy_(_rounded(linear.weight.data))
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(_rounded(x))


def quantize_layers(layers: nn.Module, device: Device) -> None:
    if device.is_gpu:
        check_has_fp8(device, "quantization: fp8")
    for path in [path for path, layer in layers.named_modules() if _can_quantize(layer)]:
        layer = layers.get_submodule(path)
        quantized: nn.Module
        if isinstance(layer, Fp8Linear):
            quantized = W8A8Linear(layer.weight.data, layer.scales.values, layer.bias)
        elif device.is_gpu:
            assert isinstance(layer, nn.Linear)
            quantized = W8A8Linear(*quantize_rows(layer.weight.data), layer.bias)
        else:
            assert isinstance(layer, nn.Linear)
            quantized = EmulatedW8A8Linear(layer)
        layers.set_submodule(path, quantized)
    if device.is_gpu:
        torch.cuda.empty_cache()


def quantize_encoder(encoder: nn.Module, device: Device) -> None:
    """Quantises the linear layers that are in lists. In a tuned family, that leaves out the final projector."""
    for child in encoder.children():
        quantize = quantize_layers if isinstance(child, nn.ModuleList) else quantize_encoder
        quantize(child, device)


def check_has_fp8(device: Device, setting: str) -> None:
    if torch.cuda.get_device_capability(device.torch) < FP8_CAPABILITY:
        raise LoadError(f"{setting} needs a GPU of compute capability 8.9 or later, such as an L4 or an H100")
    if device.dtype != torch.bfloat16:
        raise LoadError(f"on a GPU, {setting} needs the dtype bfloat16")


def _can_quantize(layer: nn.Module) -> bool:
    """A checkpoint's FP8 weight with a scale for each block keeps its own kernel, and 16-bit inputs."""
    if not isinstance(layer, nn.Linear | Fp8Linear) or (isinstance(layer, Fp8Linear) and layer.scales.block):
        return False
    outputs, inputs = layer.weight.shape
    return outputs >= _MIN_OUTPUTS and not outputs % _ALIGNMENT and not inputs % _ALIGNMENT


def _rounded(x: Tensor) -> Tensor:
    values, scales = quantize_rows(x)
    return (values.float() * scales).to(x.dtype)
