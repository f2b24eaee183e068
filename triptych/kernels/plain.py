"""The decoder's elementwise operations in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.models.rotary import Angles


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `x` to `residual` in place, and return the sum's norm. Both are [tokens, width]."""
    return torch.rms_norm(residual.add_(x), weight.shape, weight, eps)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A product of bfloat16 factors, in float32, which is also the dtype of `bias`. Only CPUs need it."""
    return F.linear(x.float(), weight.float(), bias).bfloat16()


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    """Rotate `heads` query heads and then the key heads, [tokens, all heads, dim], in place, after their `norms`."""
    if norms is not None:
        for part, weight in zip((qk[:, :heads], qk[:, heads:]), norms, strict=True):
            part.copy_(torch.rms_norm(part, weight.shape, weight, eps))
    cos, sin = angles.table.chunk(2, dim=1)
    turning = qk[..., : 2 * cos.shape[-1]]
    first, second = (turning[..., ::2], turning[..., 1::2]) if angles.rotary.adjacent else turning.chunk(2, dim=-1)
    turned = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(turned)
