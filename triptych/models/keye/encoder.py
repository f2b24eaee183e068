"""Keye-VL's vision encoder: a SigLIP model and a projector. It packs frames of any size into one sequence."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.keye.processor import MERGE, KeyeConfig, KeyeProcessor
from triptych.models.loader import EncoderLoader
from triptych.runtime import kernels
from triptych.runtime.rotary import Angles, Rotary, inverse_frequencies
from triptych.runtime.varlen import Lengths


class Layer(nn.Module):
    def __init__(self, config: KeyeConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.layer_norm1 = nn.LayerNorm(width, config.eps)
        self.layer_norm2 = nn.LayerNorm(width, config.eps)
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})
        fc1 = nn.Linear(width, config.mlp_width)
        fc2 = nn.Linear(config.mlp_width, width)
        self.mlp = nn.Sequential(OrderedDict(fc1=fc1, activation_fn=nn.GELU("tanh"), fc2=fc2))

    def forward(self, x: Tensor, residual: Tensor, angles: Angles, lengths: Lengths) -> Tensor:
        """`x`, [tokens, width], is the previous layer's output. A fused kernel adds it to `residual` in place."""
        ops = kernels.on(x)
        normed = ops.add_layer_norm_(residual, x, self.layer_norm1)
        q, k, v = (self.self_attn[f"{name}_proj"](normed).unflatten(1, (self.heads, -1)) for name in "qkv")
        for part in (q, k):
            ops.rotate_(part, angles, self.heads, None, 0.0)
        x = self.self_attn["out_proj"](ops.attend_varlen(q, k, v, lengths))
        return self.mlp(ops.add_layer_norm_(residual, x, self.layer_norm2))


class PatchEmbedding(nn.Module):
    def __init__(self, config: KeyeConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_embedding = nn.Conv2d(3, config.width, config.patch, config.patch)
        self.position_embedding = nn.Embedding(config.table_side**2, config.width)
        self.mean_std = nn.Buffer(torch.tensor((config.mean, config.std))[:, :, None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """Embeds uint8 [frames, 3, height, width] as [frames, rows, columns, width]."""
        mean, std = self.mean_std
        patch = self.config.patch
        side = self.config.table_side
        weight = self.patch_embedding.weight
        patches = frames.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        normalized = ((patches / 255 - mean) / std).to(weight.dtype)
        x = F.linear(normalized.flatten(3), weight.flatten(1), self.patch_embedding.bias)
        table = self.position_embedding.weight.view(1, side, side, -1).permute(0, 3, 1, 2)
        return x + F.interpolate(table, x.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)


class Projector(nn.Module):
    def __init__(self, config: KeyeConfig) -> None:
        super().__init__()
        merged = config.width * MERGE**2
        self.pre_norm = nn.LayerNorm(merged if config.norm_after_merge else config.width)
        self.linear_1 = nn.Linear(merged, merged)
        self.linear_2 = nn.Linear(merged, config.out_width)

    def forward(self, merged: Tensor) -> Tensor:
        x = self.pre_norm(merged.view(-1, *self.pre_norm.normalized_shape)).view_as(merged)
        return self.linear_2(F.gelu(self.linear_1(x)))


class KeyeEncoder(nn.Module):
    def __init__(self, config: KeyeConfig) -> None:
        super().__init__()
        self.width = config.width
        self.heads = config.heads
        self.embeddings = PatchEmbedding(config)
        self.post_layernorm = nn.LayerNorm(config.width, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.mlp_AR = Projector(config)
        # Half of a head's pairs rotate with a patch's row, and half with its column.
        half = inverse_frequencies(10_000, config.width // config.heads // 2)
        self.frequencies = nn.Buffer(half.repeat(2), persistent=False)
        self.axes = nn.Buffer(torch.arange(2).repeat_interleave(len(half)), persistent=False)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        """A piece is uint8 [frames, 3, height, width], and its frames attend to each other."""
        embedded = [self.embeddings(piece) for piece in pieces]
        grids = [each.shape[:3] for each in embedded]
        lengths = tuple(grid.numel() for grid in grids)
        x = torch.cat([each.flatten(0, 2) for each in embedded])
        positions = [torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in grid))[:, 1:] for grid in grids]
        x = self.run_layers(x, torch.zeros_like(x), torch.cat(positions), lengths)
        # Each square of MERGE x MERGE patches becomes one row.
        merged = [
            each.view(-1, MERGE, grid[2] // MERGE, MERGE * x.shape[1]).transpose(1, 2).flatten(2).flatten(0, 1)
            for each, grid in zip(x.split(lengths), grids, strict=True)
        ]
        return list(self.mlp_AR(torch.cat(merged)).split([len(each) for each in merged]))

    def run_layers(self, x: Tensor, residual: Tensor, coordinates: Tensor, lengths: Lengths) -> Tensor:
        angles = Angles(Rotary(self.frequencies, self.axes), coordinates)
        for layer in self.layers:
            x = layer(x, residual, angles, lengths)
        return kernels.on(x).add_layer_norm_(residual, x, self.post_layernorm)


class KeyeLoader(EncoderLoader[KeyeProcessor]):
    def build(self) -> KeyeEncoder:
        return KeyeEncoder(self.processor.encoder_config)

    def checkpoint_name(self, name: str) -> str:
        if name.startswith("mlp_AR."):
            return name
        if name.startswith("layers."):
            return f"visual.vision_model.encoder.{name}"
        return f"visual.vision_model.{name}"
