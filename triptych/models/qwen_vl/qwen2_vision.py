"""The vision models of Qwen2-VL and Qwen2.5-VL."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from triptych.models.qwen_vl.packed import NORM_EPS, Block, Grid, Norm, PackedVisionModel, add_norm_, plain_mlp
from triptych.runtime.devices.transfer import upload
from triptych.runtime.varlen import Lengths


class Merger(nn.Module):
    """Makes one embedding of each square of patches, which are consecutive rows."""

    def __init__(self, width: int, merge_size: int, out_width: int, norm_class: type[Norm]) -> None:
        super().__init__()
        self.merged_width = merged_width = width * merge_size**2
        self.ln_q = norm_class(width, NORM_EPS)
        self.mlp = nn.Sequential(nn.Linear(merged_width, merged_width), nn.GELU(), nn.Linear(merged_width, out_width))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.mlp(add_norm_(residual, x, self.ln_q).view(-1, self.merged_width))


class Qwen2VisionModel(PackedVisionModel):
    def __init__(self, config: Any) -> None:
        width = config.embed_dim
        super().__init__(config, width, has_patch_bias=False)
        inner_width = int(width * config.mlp_ratio)
        self.blocks = nn.ModuleList(
            Block(width, config.num_heads, nn.LayerNorm, plain_mlp(width, inner_width, config.hidden_act))
            for _ in range(config.depth)
        )
        self.merger = Merger(width, self.merge_size, config.hidden_size, nn.LayerNorm)

    def forward(self, patches: Tensor, grids: list[Grid]) -> Tensor:
        x = self.embed(patches)
        lengths = tuple(rows * columns for rows, columns in grids)
        return self.run_layers(x, torch.zeros_like(x), self.coordinates(grids), lengths)

    def run_layers(self, x: Tensor, residual: Tensor, coordinates: Tensor, lengths: Lengths) -> Tensor:
        angles = self.angles(coordinates)
        for block in self.blocks:
            x = block(x, residual, angles, lengths)
        return self.merger(x, residual)


class GatedMlp(nn.Module):
    """The gate and the up projection stay two layers, because an adapter may change either."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size)
        self.activation_fn = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation_fn(self.gate_proj(x)).mul_(self.up_proj(x)))


class Qwen25VisionModel(PackedVisionModel):
    """Most of its blocks attend within windows. So its patches are sorted by window, and each window is a sequence."""

    def __init__(self, config: Any) -> None:
        width = config.hidden_size
        super().__init__(config, width, has_patch_bias=False)
        # A window's side, in merged squares.
        self.window_side = config.window_size // config.patch_size // self.merge_size
        self.full_blocks = frozenset(config.fullatt_block_indexes)
        self.blocks = nn.ModuleList(
            Block(width, config.num_heads, nn.RMSNorm, GatedMlp(config)) for _ in range(config.depth)
        )
        self.merger = Merger(width, self.merge_size, config.out_hidden_size, nn.RMSNorm)

    def forward(self, patches: Tensor, grids: list[Grid]) -> Tensor:
        square = self.merge_size**2
        windows = self._windows(grids)
        order = upload(windows.argsort(kind="stable"), patches.device)

        def by_window(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, square))[order].flatten(0, 1)

        x = by_window(self.embed(patches))
        residual = torch.zeros_like(x)
        angles = self.angles(by_window(self.coordinates(grids)))
        image_lengths = tuple(rows * columns for rows, columns in grids)
        window_lengths = tuple((np.bincount(windows) * square).tolist())
        for index, block in enumerate(self.blocks):
            x = block(x, residual, angles, image_lengths if index in self.full_blocks else window_lengths)
        return self.merger(x, residual)[order.argsort()]

    def _windows(self, grids: list[Grid]) -> np.ndarray:
        """The number of each merged square's window. Windows count row by row, and on from one image to the next."""
        numbers = []
        first = 0
        for grid in grids:
            rows, columns = (np.arange(count // self.merge_size) // self.window_side for count in grid)
            numbers.append((first + rows[:, None] * (columns[-1] + 1) + columns).ravel())
            first = numbers[-1][-1] + 1
        return np.concatenate(numbers)
