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
    """Add `x` to `residual` in place, and return the sum's layer norm."""
    return norm(residual.add_(x))


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Attention without a mask, within each of several sequences that are packed end to end.

    `q`, `k` and `v` are [tokens, heads, dim], and have the same strides. The result is [tokens, heads * dim].
    """
    outputs = []
    start = 0
    # Neighbouring sequences of one length run as one batch.
    for length, neighbours in groupby(lengths):
        end = start + length * len(list(neighbours))
        batch = [x[start:end].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v)]
        outputs.append(F.scaled_dot_product_attention(*batch).transpose(1, 2).reshape(end - start, -1))
        start = end
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Multiply bfloat16 operands in float32, which is also the dtype of `bias`. Only CPUs need this."""
    return F.linear(x.float(), weight.float(), bias).bfloat16()


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    """Apply the QK `norms` and RoPE in place. `qk` is [tokens, heads + kv_heads, dim], with the query heads first."""
    if norms is not None:
        for part, weight in zip((qk[:, :heads], qk[:, heads:]), norms, strict=True):
            part.copy_(torch.rms_norm(part, weight.shape, weight, eps))
    cos, sin = angles.table.chunk(2, dim=1)
    rotary_part = qk[..., : 2 * cos.shape[-1]]
    if angles.rotary.adjacent:
        first, second = rotary_part[..., ::2], rotary_part[..., 1::2]
    else:
        first, second = rotary_part.chunk(2, dim=-1)
    new_first = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(new_first)
