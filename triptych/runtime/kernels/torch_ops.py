"""The networks' operations in torch."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.runtime.rotary import Angles


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `x` to `residual` in place, and return the sum's norm. Both are [tokens, width]."""
    return torch.rms_norm(residual.add_(x), weight.shape, weight, eps)


def add_layer_norm_(residual: Tensor, x: Tensor, norm: nn.LayerNorm) -> Tensor:
    """The same for a layer norm."""
    return norm(residual.add_(x))


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Each token attends to all of its span. [tokens, heads, dim] in, with one stride, and [tokens, width] out."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in runs]
    attended = [
        F.scaled_dot_product_attention(*(part.unflatten(0, run).transpose(1, 2) for part in qkv))
        .transpose(1, 2)
        .reshape(-1, q[0].numel())
        for run, *qkv in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    ]
    return torch.cat(attended) if attended[1:] else attended[0]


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
