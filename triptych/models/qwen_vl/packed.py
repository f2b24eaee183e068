"""What the Qwen families' vision models share. They pack images of any size into one sequence."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from triptych.runtime import kernels
from triptych.runtime.rotary import Angles, Rotary, inverse_frequencies
from triptych.runtime.varlen import Lengths, VarlenAttention

NORM_EPS = 1e-6
# Published configs name no base for RoPE.
_DEFAULT_ROPE_THETA = 10_000

# An image's rows and columns of patches.
Grid = tuple[int, int]
Norm = nn.LayerNorm | nn.RMSNorm


def add_norm_(residual: Tensor, x: Tensor, norm: Norm, next_layer: nn.Module | None = None) -> Any:
    """Adds `x` to `residual` in place, and returns the sum's norm as `next_layer` takes it, in one fused kernel."""
    ops = kernels.before(next_layer, x)
    if isinstance(norm, nn.RMSNorm):
        return ops.add_rms_norm_(residual, x, norm.weight, norm.eps)
    return ops.add_layer_norm_(residual, x, norm)


def plain_mlp(width: int, inner_width: int, activation: str) -> nn.Module:
    fc1 = nn.Linear(width, inner_width)
    fc2 = nn.Linear(inner_width, width)
    return nn.Sequential(OrderedDict(fc1=fc1, activation_fn=ACT2FN[activation], fc2=fc2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, norm_class: type[Norm], mlp: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = norm_class(width, NORM_EPS)
        self.norm2 = norm_class(width, NORM_EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.attend = VarlenAttention()
        self.mlp = mlp

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, lengths: Lengths) -> Tensor:
        """`x`, [patches, width], is the previous block's output, which has yet to be added to `residual`."""
        project = self.attn["qkv"]
        qkv = project(add_norm_(residual, x, self.norm1, project)).unflatten(1, (3 * self.heads, -1))
        kernels.on(x).rotate_(qkv[:, : 2 * self.heads], angles, self.heads, None, 0.0)
        x = self.attn["proj"](self.attend(*qkv.chunk(3, dim=1), lengths))
        return self.mlp(add_norm_(residual, x, self.norm2, getattr(self.mlp, "fc1", None)))


class PackedVisionModel(nn.Module):
    """The patch embedding and the 2D RoPE. A subclass's `forward` takes the patches, and each image's grid."""

    def __init__(self, config: Any, width: int, has_patch_bias: bool) -> None:
        super().__init__()
        self.width = width
        self.heads = config.num_heads
        self.merge_size = config.spatial_merge_size
        patch = (config.temporal_patch_size, config.patch_size, config.patch_size)
        projection = nn.Conv3d(config.in_channels, width, patch, patch, bias=has_patch_bias)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        # Half of a head's pairs rotate with a patch's row, and half with its column.
        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", _DEFAULT_ROPE_THETA)
        half = inverse_frequencies(theta, width // config.num_heads // 2)
        self.frequencies = nn.Buffer(half.repeat(2), persistent=False)
        self.axes = nn.Buffer(torch.arange(2).repeat_interleave(len(half)), persistent=False)

    def embed(self, patches: Tensor) -> Tensor:
        """The convolution's windows do not overlap, so it is a matmul."""
        projection: Any = self.patch_embed["proj"]
        return F.linear(patches, projection.weight.flatten(1), projection.bias)

    def coordinates(self, grids: list[Grid]) -> Tensor:
        """Each patch's row and column in its image."""
        by_grid = {}
        for grid in set(grids):
            pairs = torch.cartesian_prod(*(torch.arange(count, device=self.axes.device) for count in grid))
            by_grid[grid] = self.in_squares(pairs.view(*grid, 2))
        return torch.cat([by_grid[grid] for grid in grids])

    def angles(self, coordinates: Tensor) -> Angles:
        return Angles(Rotary(self.frequencies, self.axes), coordinates)

    def in_squares(self, values: Tensor) -> Tensor:
        """Orders [rows, columns, width] as the processor orders patches, with each merged square's together."""
        squares = values.unflatten(1, (-1, self.merge_size)).unflatten(0, (-1, self.merge_size))
        return squares.transpose(1, 2).flatten(0, 3)
