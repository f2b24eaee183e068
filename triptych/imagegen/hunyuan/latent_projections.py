"""From latents to the backbone's hidden states and back, each through a UNet block that sees the timestep."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GROUPS = 32
_FREQUENCIES = 128


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * _FREQUENCIES, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        """From float32 [images] to [images, width]."""
        angles = times[:, None] * 10_000 ** (-torch.arange(_FREQUENCIES, device=times.device) / _FREQUENCIES)
        return self.mlp(torch.cat((angles.cos(), angles.sin()), dim=1).to(dtype))


class ResBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, time_width: int) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(
            nn.GroupNorm(_GROUPS, in_channels), nn.SiLU(), nn.Conv2d(in_channels, out_channels, 3, padding=1)
        )
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * out_channels))
        self.out_layers = nn.ModuleDict(
            {"0": nn.GroupNorm(_GROUPS, out_channels), "3": nn.Conv2d(out_channels, out_channels, 3, padding=1)}
        )
        self.skip_connection = nn.Conv2d(in_channels, out_channels, 1) if in_channels != out_channels else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
        modulated = torch.addcmul(shift, self.out_layers["0"](self.in_layers(x)), 1 + scale)
        return self.skip_connection(x) + self.out_layers["3"](F.silu(modulated))


class LatentEmbedder(nn.Module):
    """In Distil, `cfg_distilled` adds a token for the guidance scale, and `use_meanflow` for the next timestep."""

    def __init__(
        self, channels: int, inner: int, width: int, cfg_distilled: bool = False, use_meanflow: bool = False
    ) -> None:
        super().__init__()
        blocks = nn.ModuleList([nn.Conv2d(channels, inner, 3, padding=1), ResBlock(inner, width, width)])
        self.patch_embed: Any = nn.ModuleDict({"model": blocks})
        self.time_embed = TimeEmbedding(width)
        self.timestep_emb = TimeEmbedding(width)
        self.guidance_emb = TimeEmbedding(width) if cfg_distilled else None
        self.timestep_r_emb = TimeEmbedding(width) if use_meanflow else None

    def forward(self, latents: Tensor, times: Tensor) -> Tensor:
        """Returns [images, tokens, width], time tokens first. `times` is [images, 3]: timestep, guidance, next one."""
        conv_in, block = self.patch_embed["model"]
        image_tokens = block(conv_in(latents), self.time_embed(times[:, 0], latents.dtype)).flatten(2).mT
        layers = (self.timestep_emb, self.guidance_emb, self.timestep_r_emb)
        time_tokens = [layer(t, latents.dtype)[:, None] for layer, t in zip(layers, times.T, strict=True) if layer]
        return torch.cat((*time_tokens, image_tokens), dim=1)


class VelocityHead(nn.Module):
    def __init__(self, channels: int, inner: int, width: int) -> None:
        super().__init__()
        conv_out = nn.Sequential(nn.GroupNorm(_GROUPS, inner), nn.SiLU(), nn.Conv2d(inner, channels, 3, padding=1))
        self.final_layer: Any = nn.ModuleDict({"model": nn.ModuleList([ResBlock(width, inner, width), conv_out])})
        self.time_embed_2 = TimeEmbedding(width)

    def forward(self, image_tokens: Tensor, times: Tensor) -> Tensor:
        """From [images, rows, columns, width] to the velocity of the latents."""
        block, conv_out = self.final_layer["model"]
        return conv_out(block(image_tokens.permute(0, 3, 1, 2), self.time_embed_2(times, image_tokens.dtype)))
