"""Nemotron Parse's vision encoder: C-RADIO and a neck. It packs pages of any size into one sequence."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.loader import EncoderLoader
from triptych.models.nemotron_parse.processor import MERGE, NemotronParseProcessor, RadioConfig
from triptych.runtime import kernels


class Block(nn.Module):
    def __init__(self, config: RadioConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, config.mlp_width), "fc2": nn.Linear(config.mlp_width, width)})

    def forward(self, x: Tensor, residual: Tensor, lengths: tuple[int, ...]) -> Tensor:
        """`x`, [tokens, width], is the previous layer's output. A fused kernel adds it to `residual` in place."""
        ops = kernels.on(x)
        qkv = self.attn["qkv"](ops.add_layer_norm_(residual, x, self.norm1)).unflatten(1, (3, self.heads, -1))
        x = self.attn["proj"](ops.attend_varlen(*qkv.unbind(1), lengths))
        return self.mlp["fc2"](F.gelu(self.mlp["fc1"](ops.add_layer_norm_(residual, x, self.norm2))))


class PatchEmbedding(nn.Module):
    def __init__(self, config: RadioConfig) -> None:
        super().__init__()
        self.config = config
        self.embedder = nn.Linear(3 * config.patch**2, config.width, bias=False)
        self.pos_embed = nn.Parameter(torch.empty(1, config.table_side**2, config.width))
        self.cls_token = nn.ParameterDict({"token": torch.empty(config.prefix_tokens, config.width)})
        self.mean_std = nn.Buffer(torch.tensor((config.mean, config.std))[:, :, None, None], persistent=False)
        # A document's pages mostly have one size, so their position embeddings are cached.
        self._positions = lru_cache(2)(self._interpolate_positions)

    def forward(self, page: Tensor) -> Tensor:
        """Embeds uint8 [3, height, width] as the prefix tokens and then the patches, row by row."""
        config = self.config
        height, width = page.shape[1:]
        rows, columns = config.grid(height, width)
        padded = F.pad(page, (0, columns * config.patch - width, 0, rows * config.patch - height), value=255)
        mean, std = self.mean_std
        pixels = ((padded / 255 - mean) / std).to(self.pos_embed.dtype)
        patches = pixels.view(3, rows, config.patch, columns, config.patch).permute(1, 3, 0, 2, 4)
        x = self.embedder(patches.reshape(rows * columns, -1)) + self._positions(height, width, rows, columns)
        return torch.cat((self.cls_token["token"], x))

    def _interpolate_positions(self, height: int, width: int, rows: int, columns: int) -> Tensor:
        """The position table covers the page without its padding. A patch reads it at its unpadded part's centre."""
        patch = self.config.patch
        side = self.config.table_side
        table = self.pos_embed.view(1, side, side, -1).permute(0, 3, 1, 2).float()
        size = -(-height // patch), -(-width // patch)
        if min(size) == 1:
            table = F.adaptive_avg_pool2d(table, size)
        else:
            table = F.interpolate(table, size, mode="bilinear", antialias=True)

        def centres(count: int, extent: int) -> Tensor:
            edges = (torch.arange(count + 1, device=table.device) * patch).clamp(max=extent)
            return (edges[:-1] + edges[1:]) / extent - 1

        points = torch.stack(torch.meshgrid(centres(columns, width), centres(rows, height), indexing="xy"), dim=-1)
        positions = F.grid_sample(table, points[None], padding_mode="border", align_corners=False)
        return positions[0].flatten(1).T.to(self.pos_embed.dtype).contiguous()


class RadioWithNeck(nn.Module):
    def __init__(self, config: RadioConfig) -> None:
        super().__init__()
        self.config = config
        width = config.out_width
        self.patch_generator = PatchEmbedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.conv1 = nn.Conv1d(config.width, width, 1)
        self.conv2 = nn.Conv2d(width, width, (1, MERGE), bias=False)
        self.sum_proj = nn.Linear(len(config.summary_tokens) * config.width, width)
        self.layer_norm1, self.layer_norm2, self.layer_norm3 = (nn.LayerNorm(width, 1e-6) for _ in range(3))

    def forward(self, pages: list[Tensor]) -> list[Tensor]:
        """A page's embeddings are one for each run of `MERGE` patches, and then one for its summary."""
        embedded = [self.patch_generator(page) for page in pages]
        x = torch.cat(embedded)
        lengths = tuple(len(page) for page in embedded)
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x = block(x, residual, lengths)
        return [self._neck(page) for page in (residual + x).split(lengths)]

    def _neck(self, x: Tensor) -> Tensor:
        # Neither convolution's windows overlap, so each is a matmul.
        patches = self.layer_norm1(
            F.linear(x[self.config.prefix_tokens :], self.conv1.weight[:, :, 0], self.conv1.bias)
        )
        runs = patches.unflatten(0, (-1, MERGE)).transpose(1, 2).flatten(1)
        summary = torch.cat([x[token] for token in self.config.summary_tokens])[None]
        rows = self.layer_norm2(F.linear(runs, self.conv2.weight.flatten(1)))
        return torch.cat((rows, self.layer_norm3(self.sum_proj(summary))))


class RadioLoader(EncoderLoader[NemotronParseProcessor]):
    def build(self) -> RadioWithNeck:
        return RadioWithNeck(self.processor.encoder_config)

    def checkpoint_name(self, name: str) -> str:
        if name.startswith(("patch_generator.", "blocks.")):
            return f"encoder.model_encoder.radio_model.model.{name}"
        return f"encoder.{name}"
