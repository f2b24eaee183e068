"""Rounding to FP8, and a checkpoint's weights that stay in FP8 on a GPU."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A row of zeros gets this scale.
MIN_SCALE = 1e-12


class Fp8Rows(NamedTuple):
    """Activations that are rounded for an FP8 matmul. `dtype` is the one that they had, and that its result gets."""

    values: Tensor
    scales: Tensor  # float32 [tokens, 1]
    dtype: torch.dtype


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` in FP8, and the float32 scale of each row, [..., 1], by which to multiply it."""
    values = x.float()
    scales = (values.abs().amax(-1, keepdim=True) / FP8_MAX).clamp_(min=MIN_SCALE)
    return (values / scales).to(FP8), scales


def saturate(x: Tensor) -> Tensor:
    """Rounds to FP8 without a scale. A plain cast would turn a value that is too large into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@dataclass(frozen=True)
class Fp8Scales:
    """The scales of a weight [..., out, in], as float32 [column blocks, all its rows].

    `block` is the number of columns that share a scale, or 0 if a whole row does.
    """

    values: Tensor
    block: int

    @classmethod
    def ones(cls, weight: Tensor, block: int) -> Self:
        columns = weight.shape[-1]
        blocks = -(-columns // block) if block else 1
        return cls(weight.new_ones(blocks, weight.numel() // columns, dtype=torch.float32), block)

    def of(self, view: Tensor) -> Tensor:
        """The scales of a view of the weight that has whole rows, with the same axes as that view."""
        axis = column_axis(view)
        columns = view.shape[axis]
        shape = list(view.shape)
        shape[axis] = len(self.values)
        strides = [stride // columns for stride in view.stride()]
        strides[axis] = self.values.stride(0)
        return self.values.as_strided(shape, strides, int(view.storage_offset()) // columns)


def column_axis(view: Tensor) -> int:
    """The axis on which a view has a weight's columns. It is the last, unless the view is transposed."""
    return view.stride().index(1)


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, scales: Fp8Scales) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.scales = scales

    def forward(self, x: Tensor) -> Tensor:
        from triptych.runtime.kernels.gpu.matmul import fp8_linear

        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = fp8_linear(rows, self.weight, self.scales.values, self.scales.block, self.bias)
        return out.view(*x.shape[:-1], len(self.weight))
