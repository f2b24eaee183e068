"""Speed-ups that are applied to a loaded vision encoder from outside."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from triptych.runtime import kernels, torch_private
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.quantization import W8A8Linear
from triptych.runtime.devices.tuning import pack_linears
from triptych.runtime.varlen import VarlenAttention

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class GeluLinear(nn.Module):
    """A linear layer and GELU's tanh approximation, which cuBLAS fuses into the matmul."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        rows = torch_private.linear_gelu(x.flatten(0, -2), self.linear.weight, self.linear.bias)
        return rows.unflatten(0, x.shape[:-1])


class GeluThenFp8Linear(nn.Module):
    """GELU's tanh approximation and an FP8 linear layer. One kernel applies GELU and rounds its result."""

    def __init__(self, linear: W8A8Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        rows = kernels.before(self.linear, x).gelu_tanh(x.flatten(0, -2).contiguous())
        return self.linear(rows).unflatten(0, x.shape[:-1])


class AttentionByImage(nn.Module):
    """Takes the place of `VarlenAttention` on a CPU, where the fastest `attention` takes one image at a time."""

    def __init__(self, attention: Callable[..., tuple[Tensor, None]]) -> None:
        super().__init__()
        self._attention = attention

    def forward(self, q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
        images = zip(*(each.transpose(0, 1)[None].split(lengths, dim=2) for each in (q, k, v)), strict=True)
        outputs = [self._attention(self, *image, None, scaling=q.shape[2] ** -0.5)[0] for image in images]
        return torch.cat(outputs, dim=1)[0].flatten(1)


def tune_encoder(encoder: nn.Module, device: Device) -> None:
    """Speeds up the linear layers. An encoder from transformers also gets faster attention, which takes no mask."""
    from transformers import AttentionInterface

    pack_linears(encoder, device, rows=1024)
    for module in list(encoder.modules()):
        # Patch embeddings leave their convolution in channel-major order, which each residual sum would keep.
        if type(module).__name__.endswith("VisionEmbeddings"):
            module.register_forward_hook(lambda _layer, _inputs, rows: rows.contiguous())
        _fuse_gelu(module, device)
    attention = _int16_attention if device.fixed_point else _float_attention
    for path, module in list(encoder.named_modules()):
        if isinstance(module, VarlenAttention) and not device.is_gpu:
            encoder.set_submodule(path, AttentionByImage(attention))
    name = f"triptych{attention.__name__}"
    AttentionInterface.register(name, attention)
    for module in encoder.children():
        if hasattr(module, "set_attn_implementation"):
            module.config._attn_implementation = name  # type: ignore[union-attr]


def _fuse_gelu(mlp: Any, device: Device) -> None:
    first = getattr(mlp, "fc1", None)
    activation = getattr(mlp, "activation_fn", None)
    if type(activation).__name__ != "GELUTanh" and getattr(activation, "approximate", "") != "tanh":
        return
    if hasattr(first, "gelu"):
        mlp.fc1.gelu = True
        mlp.activation_fn = nn.Identity()
    elif device.is_gpu and isinstance(first, nn.Linear) and first.bias is not None:
        mlp.fc1 = GeluLinear(first)
        mlp.activation_fn = nn.Identity()
    elif isinstance(getattr(mlp, "fc2", None), W8A8Linear):
        mlp.fc2 = GeluThenFp8Linear(mlp.fc2)
        mlp.activation_fn = nn.Identity()


def fastest_attention() -> AbstractContextManager[None]:
    return sdpa_kernel(_FASTEST_FIRST, set_priority=True)


def _float_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and 256 < q.shape[2] <= 2048:
        # Plain matmuls are twice as fast as SDPA here, as long as one head's scores stay in the cache.
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
        q = q * scaling
        for image in range(q.shape[0]):
            for head in range(q.shape[1]):
                out[image, :, head] = (q[image, head] @ k[image, head].T).softmax(-1) @ v[image, head]
        return out, None
    return F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2), None


def _int16_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    from triptych.runtime.kernels.cpu.int16_attention import attend_int16, supports

    if not supports(q, k):
        return _float_attention(module, q, k, v, None, scaling=scaling)
    return attend_int16(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scaling), None
