"""The parts of a vision encoder over packed images for which faster ones are swapped in."""

from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from triptych.runtime import kernels

# The packed sequences' lengths. In a CUDA graph, a buffer with the attention kernel's spans takes their place.
Lengths = tuple[int, ...] | Tensor


class VarlenAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> Tensor:
        return kernels.on(q).attend_varlen(q, k, v, lengths)


@runtime_checkable
class PackedLayers(Protocol):
    """A vision model whose layers' kernels depend only on the number of patches, so that CUDA graphs can hold them."""

    width: int
    heads: int

    def run_layers(self, x: Tensor, residual: Tensor, coordinates: Tensor, lengths: Lengths) -> Tensor:
        """The layers take the sum of `x` and `residual`, [patches, width]. `coordinates` are rows and columns.

        The result has a row for each patch, or for each group of consecutive patches.
        """
