"""Rotary embeddings on one axis or several. Families differ only in the data here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych.errors import LoadError

# The other kinds change their frequencies as a sequence grows, which would invalidate cached keys.
_FIXED_KINDS = ("linear", "llama3", "yarn")

Layout = Literal["bands", "interleaved", "time_last"]


def frequency_axes(layout: Layout, sections: Sequence[int]) -> list[int]:
    """For each frequency, the axis that it reads: 0 is time, 1 is height and 2 is width."""
    if layout == "bands":
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    if layout == "interleaved":
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections))]
    return [1, 2] * sections[0] + [0] * sections[2]


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head turns by `frequencies[i]` times the position on `axes[i]`. The rest of the head stays.

    A pair is two neighbours if `adjacent`, and otherwise has one element in each half of the part that turns.
    """

    frequencies: Tensor
    axes: Tensor
    adjacent: bool = False
    scale: float = 1.0

    @classmethod
    def of(cls, config: Any, head_dim: int, device: torch.device, layout: Layout | None, adjacent: bool) -> Self:
        """A decoder's. Without a `layout`, it has one axis."""
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            width = int(head_dim * rope.get("partial_rotary_factor", 1))
            frequencies, scale = inverse_frequencies(rope["rope_theta"], width), 1.0
        elif rope["rope_type"] in _FIXED_KINDS:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        else:
            raise LoadError(f"rope_type '{rope['rope_type']}' is not supported; default, {', '.join(_FIXED_KINDS)} are")
        axes = frequency_axes(layout, rope["mrope_section"]) if layout else [0] * len(frequencies)
        if len(axes) != len(frequencies):
            raise LoadError(f"mrope_section covers {len(axes)} frequencies, but a head has {len(frequencies)}")
        return cls(frequencies.to(device), torch.tensor(axes, device=device), adjacent, scale)


@dataclass(frozen=True)
class Angles:
    """How a step's tokens turn, in all layers. `positions` is contiguous int64, [tokens, axes]."""

    rotary: Rotary
    positions: Tensor

    @cached_property
    def table(self) -> Tensor:
        """float32 [tokens, 2, pairs]: cosines, then sines. The Triton kernel needs none."""
        angles = self.positions[:, self.rotary.axes] * self.rotary.frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self.rotary.scale


def inverse_frequencies(theta: float, width: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
