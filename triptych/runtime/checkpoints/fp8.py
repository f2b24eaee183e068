"""Reads the FP8 weights of a checkpoint, with their scales."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from triptych.errors import LoadError
from triptych.runtime.checkpoints.fp8_format import Fp8Format

# Despite the first name, both multiply the weight.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
# Activations and the KV cache are not quantised, so their scales go unused. FP8's zero points are all zero.
_UNUSED = re.compile(r"[._]((input|output|activation|q|k|v|kv|prob)_scale|(weight|input|q|k|v)_zero_point)$")


@dataclass(frozen=True)
class ScaledWeight:
    """Stands in for a lazy slice of safetensors, and dequantises the weight when it is read."""

    name: str
    values: Any
    scale: Any | None
    block: tuple[int, int] | None

    def get_shape(self) -> list[int]:
        return list(self.values.get_shape())

    def __getitem__(self, index: Any) -> Tensor:
        return self.values[...].float().mul_(self.scales())[index]

    def scales(self, compact_axis: int | None = None) -> Tensor:
        """Float32 scales that broadcast against the weight. `compact_axis` keeps one scale for each block."""
        if self.scale is None:
            raise LoadError(f"the checkpoint lacks the scale of its FP8 tensor {self.name}")
        shape = self.get_shape()
        scales = self.scale[...].float()
        scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.dim()))
        blocks = [1] * (len(shape) - 2) + list(self.block or (1, 1))
        fits = scales.dim() == len(shape) and all(
            count in (1, size, -(-size // block))
            for count, size, block in zip(scales.shape, shape, blocks, strict=True)
        )
        if not fits:
            raise LoadError(
                f"tensor {self.name} is {shape}, which its scales of {self.scale.get_shape()} do not fit. "
                f"The checkpoint's config gives {f'blocks of {list(self.block)}' if self.block else 'no block size'}"
            )
        for axis, size in enumerate(shape):
            if axis != compact_axis and scales.shape[axis] not in (1, size):
                scales = scales.repeat_interleave(blocks[axis], dim=axis).narrow(axis, 0, size)
        return scales


def with_scales(stored: dict[str, Any], fp8: Fp8Format) -> dict[str, Any]:
    """Replaces each FP8 weight and its scale with one `ScaledWeight`."""
    tensors = {name: tensor for name, tensor in stored.items() if not _UNUSED.search(name)}
    for name in [name for name, tensor in tensors.items() if tensor.get_dtype() in ("F8_E4M3", "F8_E5M2")]:
        scale = next((tensors.pop(name + suffix) for suffix in _SCALE_SUFFIXES if name + suffix in tensors), None)
        tensors[name] = ScaledWeight(name, tensors[name], scale, fp8.block)
    return tensors
