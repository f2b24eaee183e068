"""Rotary position embeddings (RoPE) on one axis, or on several (M-RoPE). Families differ only in the data here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych.errors import LoadError

# The other RoPE types change their frequencies as a sequence grows, which would invalidate cached keys.
_STATIC_TYPES = ("linear", "llama3", "yarn")

Layout = Literal["bands", "interleaved", "time_last"]


def frequency_axes(layout: Layout, sections: Sequence[int]) -> list[int]:
    """Returns the position axis of each frequency: 0 is time, 1 is height and 2 is width."""
    if layout == "bands":
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    if layout == "interleaved":
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections))]
    return [1, 2] * sections[0] + [0] * sections[2]


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head is rotated by `frequencies[i]` times the position on `axes[i]`. The rest is left as it is.

    If `adjacent`, a pair is two neighbours (GPT-J style). Otherwise it has one element in each half (NeoX style).
    """

    frequencies: Tensor
    axes: Tensor
    adjacent: bool = False
    scale: float = 1.0

    @classmethod
    def of(cls, config: Any, head_dim: int, device: torch.device, layout: Layout | None, adjacent: bool) -> Self:
        """Reads a decoder's config. Without a `layout`, positions have one axis."""
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            width = int(head_dim * rope.get("partial_rotary_factor", 1))
            frequencies = inverse_frequencies(rope["rope_theta"], width)
            scale = 1.0
        elif rope["rope_type"] in _STATIC_TYPES:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        else:
            supported = ", ".join(_STATIC_TYPES)
            raise LoadError(f"rope_type '{rope['rope_type']}' is not supported; default, {supported} are")
        axes = frequency_axes(layout, rope["mrope_section"]) if layout else [0] * len(frequencies)
        if len(axes) != len(frequencies):
            raise LoadError(f"mrope_section covers {len(axes)} frequencies, but a head has {len(frequencies)}")
        return cls(frequencies.to(device), torch.tensor(axes, device=device), adjacent, scale)


@dataclass(frozen=True)
class Angles:
    """The rotations of a step's tokens, which all layers share. `positions` is contiguous int64, [tokens, axes]."""

    rotary: Rotary
    positions: Tensor

    @cached_property
    def table(self) -> Tensor:
        """The cosines and sines, as float32 [tokens, 2, pairs]. The Triton kernel computes its own."""
        angles = self.positions[:, self.rotary.axes] * self.rotary.frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self.rotary.scale


def inverse_frequencies(theta: float, width: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
