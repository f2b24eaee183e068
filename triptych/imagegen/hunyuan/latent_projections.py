"""The ways between latents and the backbone's rows: a UNet block in, and one out, each conditioned on the time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GROUPS, _FREQUENCIES = 32, 128


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * _FREQUENCIES, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        """From float32 [images] to [images, width]."""
        angles = times[:, None] * 10_000 ** (-torch.arange(_FREQUENCIES, device=times.device) / _FREQUENCIES)
        return self.mlp(torch.cat((angles.cos(), angles.sin()), dim=1).to(dtype))


class Block(nn.Module):
    def __init__(self, before: int, after: int, time_width: int) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(nn.GroupNorm(_GROUPS, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * after))
        self.out_layers = nn.ModuleDict({"0": nn.GroupNorm(_GROUPS, after), "3": nn.Conv2d(after, after, 3, padding=1)})
        self.skip_connection = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
        modulated = torch.addcmul(shift, self.out_layers["0"](self.in_layers(x)), 1 + scale)
        return self.skip_connection(x) + self.out_layers["3"](F.silu(modulated))


class LatentEmbedder(nn.Module):
    """With `guided` and `mean_flow`, as in Distil, the guidance scale and the step's end each get a row too."""

    def __init__(self, channels: int, inner: int, width: int, guided: bool = False, mean_flow: bool = False) -> None:
        super().__init__()
        blocks = nn.ModuleList([nn.Conv2d(channels, inner, 3, padding=1), Block(inner, width, width)])
        self.patch_embed: Any = nn.ModuleDict({"model": blocks})
        self.time_embed, self.timestep_emb = TimeEmbedding(width), TimeEmbedding(width)
        self.guidance_emb = TimeEmbedding(width) if guided else None
        self.timestep_r_emb = TimeEmbedding(width) if mean_flow else None

    def forward(self, latents: Tensor, times: Tensor) -> Tensor:
        """To [images, rows, width], with the slots last. `times` is [images, 3]: now, the guidance, and the end."""
        widen, block = self.patch_embed["model"]
        slots = block(widen(latents), self.time_embed(times[:, 0], latents.dtype)).flatten(2).mT
        layers = (self.timestep_emb, self.guidance_emb, self.timestep_r_emb)
        first = [layer(time, latents.dtype)[:, None] for layer, time in zip(layers, times.T, strict=True) if layer]
        return torch.cat((*first, slots), dim=1)


class VelocityHead(nn.Module):
    def __init__(self, channels: int, inner: int, width: int) -> None:
        super().__init__()
        narrow = nn.Sequential(nn.GroupNorm(_GROUPS, inner), nn.SiLU(), nn.Conv2d(inner, channels, 3, padding=1))
        self.final_layer: Any = nn.ModuleDict({"model": nn.ModuleList([Block(width, inner, width), narrow])})
        self.time_embed_2 = TimeEmbedding(width)

    def forward(self, slots: Tensor, times: Tensor) -> Tensor:
        """From [images, rows, columns, width] to the velocity of the latents."""
        block, narrow = self.final_layer["model"]
        return narrow(block(slots.permute(0, 3, 1, 2), self.time_embed_2(times, slots.dtype)))
