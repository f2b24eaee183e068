"""Rotary angles for a step's positions, computed once and shared by all layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triptych.errors import LoadError

# The other kinds change their frequencies as a sequence grows, which would invalidate cached keys.
_FIXED_KINDS = ("linear", "llama3", "yarn")


class Rotary:
    """`axes[i]` is the position axis that frequency i reads. Without it, there is one axis."""

    def __init__(self, config: Any, head_dim: int, device: torch.device, axes: Sequence[int] | None = None) -> None:
        kind = config.rope_parameters["rope_type"]
        if kind == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        elif kind in _FIXED_KINDS:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise LoadError(f"rope_type '{kind}' is not supported; default, {', '.join(_FIXED_KINDS)} are")
        self._frequencies = frequencies.to(device)
        self._axes = torch.tensor(axes or [0] * len(frequencies), device=device)
        self.num_axes = max(axes or [0]) + 1

    def __call__(self, positions: Tensor) -> Tensor:
        """[tokens, axes] to float32 [tokens, 2, head_dim / 2]: cosines, then sines."""
        angles = positions[:, self._axes] * self._frequencies
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self._scale
