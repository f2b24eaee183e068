"""Speed-ups that are applied to a loaded tower from outside."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from triptych.runtime.devices.device import Device
from triptych.runtime.devices.tuning import pack_linears

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class GeluLinear(nn.Module):
    """A linear layer and GELU's tanh form, which cuBLAS applies before it writes the product."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        rows = torch._addmm_activation(self.linear.bias, x.flatten(0, -2), self.linear.weight.T, use_gelu=True)
        return rows.unflatten(0, x.shape[:-1])


def tune_encoder(tower: nn.Module, device: Device) -> None:
    """A transformers tower also gets faster attention. It must attend without a mask."""
    from transformers import AttentionInterface

    pack_linears(tower, device, rows=1024)
    for mlp in list(tower.modules()):
        # Patches are read off a convolution's output channel by channel, and each residual sum would keep that order.
        if type(mlp).__name__.endswith("VisionEmbeddings"):
            mlp.register_forward_hook(lambda _layer, _inputs, rows: rows.contiguous())
        _fuse_gelu(mlp, device)
    attention = _fixed_attention if device.fixed_point else _tower_attention
    AttentionInterface.register(name := f"triptych{attention.__name__}", attention)
    for module in tower.children():
        if hasattr(module, "set_attn_implementation"):
            module.config._attn_implementation = name  # type: ignore[union-attr]


def _fuse_gelu(mlp: Any, device: Device) -> None:
    first, activation = getattr(mlp, "fc1", None), getattr(mlp, "activation_fn", None)
    if type(activation).__name__ != "GELUTanh" and getattr(activation, "approximate", "") != "tanh":
        return
    if hasattr(first, "gelu"):
        mlp.fc1.gelu, mlp.activation_fn = True, nn.Identity()
    elif device.is_gpu and isinstance(first, nn.Linear) and first.bias is not None:
        mlp.fc1, mlp.activation_fn = GeluLinear(first), nn.Identity()


def fastest_attention() -> AbstractContextManager[None]:
    return sdpa_kernel(_FASTEST_FIRST, set_priority=True)


def _tower_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """[batch, heads, tokens, dim] in, [batch, tokens, heads, dim] out."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and 256 < q.shape[2] <= 2048:
        # Plain products are twice as fast as SDPA here, as long as one head's scores stay in the cache.
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
        q = q * scaling
        for piece in range(q.shape[0]):
            for head in range(q.shape[1]):
                out[piece, :, head] = (q[piece, head] @ k[piece, head].T).softmax(-1) @ v[piece, head]
        return out, None
    return F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2), None


def _fixed_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    from triptych.runtime.kernels.cpu.int16_attention import attend_all, fits

    if not fits(q, k):
        return _tower_attention(module, q, k, v, None, scaling=scaling)
    return attend_all(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scaling), None
