"""Qwen3-VL's vision model, which Qwen3.5 shares."""

from collections.abc import Sequence
from functools import cache
from math import isqrt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.qwen_vl.packed import NORM_EPS, Block, Grid, PackedVisionModel, plain_mlp
from triptych.runtime.varlen import Lengths


class Merger(nn.Module):
    """Makes one embedding of each square of patches, which are consecutive rows."""

    def __init__(self, config: Any, norm_after_merge: bool) -> None:
        super().__init__()
        self.merged_width = config.hidden_size * config.spatial_merge_size**2
        self.norm = nn.LayerNorm(self.merged_width if norm_after_merge else config.hidden_size, NORM_EPS)
        self.linear_fc1 = nn.Linear(self.merged_width, self.merged_width)
        self.linear_fc2 = nn.Linear(self.merged_width, config.out_hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, *self.norm.normalized_shape)).view(-1, self.merged_width)
        return self.linear_fc2(F.gelu(self.linear_fc1(x)))


class Qwen3VisionModel(PackedVisionModel):
    """`deepstack_blocks` are the blocks whose outputs also become features, which follow each embedding as columns."""

    def __init__(self, config: Any, deepstack_blocks: Sequence[int]) -> None:
        width = config.hidden_size
        super().__init__(config, width, has_patch_bias=True)
        self.deepstack_blocks = list(deepstack_blocks)
        self.pos_embed = nn.Embedding(config.num_position_embeddings, width)
        self.blocks = nn.ModuleList(
            Block(width, config.num_heads, nn.LayerNorm, plain_mlp(width, config.intermediate_size, config.hidden_act))
            for _ in range(config.depth)
        )
        self.merger = Merger(config, norm_after_merge=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(config, norm_after_merge=True) for _ in deepstack_blocks)

    def forward(self, patches: Tensor, grids: list[Grid]) -> Tensor:
        x = self.embed(patches)
        positions_of = cache(self._position_embeddings)
        residual = torch.cat([positions_of(grid) for grid in grids])
        return self.run_layers(x, residual, self.coordinates(grids), tuple(rows * columns for rows, columns in grids))

    def run_layers(self, x: Tensor, residual: Tensor, coordinates: Tensor, lengths: Lengths) -> Tensor:
        angles = self.angles(coordinates)
        features = []
        for index, block in enumerate(self.blocks):
            x = block(x, residual, angles, lengths)
            if index in self.deepstack_blocks:
                features.append(self.deepstack_merger_list[self.deepstack_blocks.index(index)](residual + x))
        return torch.cat((self.merger(residual + x), *features), dim=1)

    def _position_embeddings(self, grid: Grid) -> Tensor:
        weight = self.pos_embed.weight
        side = isqrt(len(weight))
        table = weight.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        embeddings = F.interpolate(table, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        return self.in_squares(embeddings.to(weight.dtype))
