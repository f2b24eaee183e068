"""Speed-ups that are applied to a loaded network from outside."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.activations import GELUTanh

from triptych.devices.device import Device

_TOWER_ATTENTION = "triptych_tower"
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class PackedLinear(nn.Module):
    """A linear layer kept in oneDNN's blocked layout, which `F.linear` would rebuild on every call."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, rows)
        self.offset = None if linear.bias is None else linear.bias.data
        self.activation: tuple[str, list[float], str] = ("none", [], "")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.offset, *self.activation)


def pack_linears(network: nn.Module, device: Device, rows: int) -> None:
    """`rows` is the usual number of input rows."""
    if device.torch.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    if device.dtype == torch.float32 or (
        device.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        for name in [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]:
            network.set_submodule(name, PackedLinear(network.get_submodule(name), rows))  # type: ignore[arg-type]


def tune_tower(tower: nn.Module, device: Device) -> None:
    """For a transformers tower whose pieces are all one size, so that attention needs no mask."""
    pack_linears(tower, device, rows=1024)
    for mlp in list(tower.modules()):
        first = getattr(mlp, "fc1", None)
        if isinstance(first, PackedLinear) and isinstance(getattr(mlp, "activation_fn", None), GELUTanh):
            first.activation, mlp.activation_fn = ("gelu", [], "tanh"), nn.Identity()
    AttentionInterface.register(_TOWER_ATTENTION, _tower_attention)
    for module in tower.children():
        if hasattr(module, "set_attn_implementation"):
            module.config._attn_implementation = _TOWER_ATTENTION  # type: ignore[union-attr]


def _tower_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    """[batch, heads, tokens, dim] in, [batch, tokens, heads, dim] out."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16:
        # Plain products are twice as fast as SDPA here, as long as one head's scores stay in the cache.
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
        q = q * scaling
        for piece in range(q.shape[0]):
            for head in range(q.shape[1]):
                out[piece, :, head] = (q[piece, head] @ k[piece, head].T).softmax(-1) @ v[piece, head]
        return out, None
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2), None
