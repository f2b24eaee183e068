"""The VAE. It is a video VAE, with tensors of [batch, channels, frames, height, width], used here on stills."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

# How much a level resamples the frames, the height and the width.
Factors = tuple[int, int, int]


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Conv3d(in_channels, out_channels, 3, padding=1)


def _average_channels(x: Tensor, channels: int) -> Tensor:
    return x.unflatten(1, (channels, -1)).mean(2)


def _repeat_channels(x: Tensor, channels: int) -> Tensor:
    return x.repeat_interleave(channels // x.shape[1], dim=1)


class ResnetBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm1 = _norm(in_channels)
        self.conv1 = _conv(in_channels, out_channels)
        self.norm2 = _norm(out_channels)
        self.conv2 = _conv(out_channels, out_channels)
        self.nin_shortcut = nn.Conv3d(in_channels, out_channels, 1) if in_channels != out_channels else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _norm(channels)
        self.q, self.k, self.v, self.proj_out = (nn.Conv3d(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))


class MidBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block_1 = ResnetBlock(channels, channels)
        self.attn_1 = Attention(channels)
        self.block_2 = ResnetBlock(channels, channels)


class Downsample(nn.Module):
    """A 3-D pixel unshuffle. The new channels are ordered by frame, row, column and old channel."""

    def __init__(self, in_channels: int, out_channels: int, factors: Factors) -> None:
        super().__init__()
        self.conv = _conv(in_channels, out_channels // math.prod(factors))
        self.out_channels = out_channels
        self.factors = factors

    def forward(self, x: Tensor) -> Tensor:
        return self._unshuffle(self.conv(x)) + _average_channels(self._unshuffle(x), self.out_channels)

    def _unshuffle(self, x: Tensor) -> Tensor:
        for axis in (4, 3, 2):
            x = x.unflatten(axis, (-1, self.factors[axis - 2]))
        return x.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class Upsample(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, factors: Factors) -> None:
        super().__init__()
        self.conv = _conv(in_channels, out_channels * math.prod(factors))
        self.factors = factors

    def forward(self, x: Tensor) -> Tensor:
        wide = self.conv(x)
        cells = wide.add_(_repeat_channels(x, wide.shape[1])).unflatten(1, (*self.factors, -1))
        return cells.permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _levels(config: dict[str, Any], down: bool) -> tuple[nn.Sequential, int]:
    """Returns the levels and their output channels. The levels nearest to the latents also resample time."""
    widths = config["block_out_channels"] if down else config["block_out_channels"][::-1]
    num_blocks = config["layers_per_block"] if down else config["layers_per_block"] + 1
    name, resampler = ("downsample", Downsample) if down else ("upsample", Upsample)
    spatial_levels = int(math.log2(config["ffactor_spatial"]))
    temporal_levels = int(math.log2(config["ffactor_temporal"]))
    levels = nn.Sequential()
    channels = widths[0]
    for index, width in enumerate(widths):
        level = nn.Sequential()
        level.block = nn.Sequential(*(ResnetBlock(width if n else channels, width) for n in range(num_blocks)))
        channels = width
        if index < spatial_levels:
            distance_to_latents = spatial_levels - 1 - index if down else index
            frames = 2 if distance_to_latents < temporal_levels else 1
            if config.get(f"{name}_match_channel", True):
                channels = widths[index + 1]
            level.add_module(name, resampler(width, channels, (frames, 2, 2)))
        levels.append(level)
    return levels, channels


class Encoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.conv_in = _conv(3, config["block_out_channels"][0])
        self.down, width = _levels(config, down=True)
        self.mid = MidBlock(width)
        self.norm_out = _norm(width)
        self.conv_out = _conv(width, 2 * config["latent_channels"])

    def forward(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """From [batch, 3, height, width] in -1 to 1, to scaled latents, which are sampled with `noise`."""
        frames = pixels[:, :, None].expand(-1, -1, self.config["ffactor_temporal"], -1, -1)
        x = self.mid(self.down(self.conv_in(frames)))
        moments = self.conv_out(F.silu(self.norm_out(x)))
        mean, log_variance = (moments + _average_channels(x, moments.shape[1]))[:, :, 0].chunk(2, dim=1)
        sample = mean + (log_variance.clamp(-30, 20) / 2).exp() * noise
        return (sample - (self.config.get("shift_factor") or 0)) * self.config["scaling_factor"]


class Decoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        widest = config["block_out_channels"][-1]
        self.conv_in = _conv(config["latent_channels"], widest)
        self.mid = MidBlock(widest)
        self.up, width = _levels(config, down=False)
        self.norm_out = _norm(width)
        self.conv_out = _conv(width, 3)

    def forward(self, latents: Tensor) -> Tensor:
        """The reverse of the encoder. It makes several frames, of which the last is the image."""
        z = latents[:, :, None] / self.config["scaling_factor"] + (self.config.get("shift_factor") or 0)
        x = self.conv_in(z)
        x = self.up(self.mid(x + _repeat_channels(z, x.shape[1])))
        return self.conv_out(F.silu(self.norm_out(x)))[:, :, -1]
