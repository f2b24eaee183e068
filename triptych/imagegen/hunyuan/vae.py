"""The VAE. It is one for video, with tensors of [batch, channels, frames, height, width], used here on stills."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

Factors = tuple[int, int, int]


def _norm(channels: int) -> nn.Module:
    return nn.GroupNorm(32, channels, eps=1e-6)


def _conv(before: int, after: int) -> nn.Module:
    return nn.Conv3d(before, after, 3, padding=1)


def _averaged(x: Tensor, channels: int) -> Tensor:
    return x.unflatten(1, (channels, -1)).mean(2)


def _repeated(x: Tensor, channels: int) -> Tensor:
    return x.repeat_interleave(channels // x.shape[1], dim=1)


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(before), _conv(before, after)
        self.norm2, self.conv2 = _norm(after), _conv(after, after)
        self.nin_shortcut = nn.Conv3d(before, after, 1) if before != after else nn.Identity()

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


class Middle(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block_1 = Residual(channels, channels)
        self.attn_1 = Attention(channels)
        self.block_2 = Residual(channels, channels)


class Down(nn.Module):
    """Each cell of `factors` becomes channels, in the order frame, row, column, channel."""

    def __init__(self, before: int, after: int, factors: Factors) -> None:
        super().__init__()
        self.conv, self.after, self.factors = _conv(before, after // math.prod(factors)), after, factors

    def forward(self, x: Tensor) -> Tensor:
        return self._folded(self.conv(x)) + _averaged(self._folded(x), self.after)

    def _folded(self, x: Tensor) -> Tensor:
        for axis in (4, 3, 2):
            x = x.unflatten(axis, (-1, self.factors[axis - 2]))
        return x.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class Up(nn.Module):
    def __init__(self, before: int, after: int, factors: Factors) -> None:
        super().__init__()
        self.conv, self.factors = _conv(before, after * math.prod(factors)), factors

    def forward(self, x: Tensor) -> Tensor:
        wide = self.conv(x)
        cells = wide.add_(_repeated(x, wide.shape[1])).unflatten(1, (*self.factors, -1))
        return cells.permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _levels(config: dict[str, Any], down: bool) -> tuple[nn.Sequential, int]:
    """And their last width. The levels nearest to the latents also resample time."""
    widths, name = config["block_out_channels"][:: 1 if down else -1], "downsample" if down else "upsample"
    in_space, in_time = (int(math.log2(config[f"ffactor_{axis}"])) for axis in ("spatial", "temporal"))
    levels, before = nn.Sequential(), widths[0]
    for index, width in enumerate(widths):
        level, blocks = nn.Sequential(), config["layers_per_block"] + (not down)
        level.block = nn.Sequential(*(Residual(width if n else before, width) for n in range(blocks)))
        before = width
        if index < in_space:
            frames = 2 if (index >= in_space - in_time if down else index < in_time) else 1
            before = widths[index + 1] if config.get(f"{name}_match_channel", True) else width
            level.add_module(name, (Down if down else Up)(width, before, (frames, 2, 2)))
        levels.append(level)
    return levels, before


class Encoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.conv_in = config, _conv(3, config["block_out_channels"][0])
        self.down, width = _levels(config, down=True)
        self.mid, self.norm_out = Middle(width), _norm(width)
        self.conv_out = _conv(width, 2 * config["latent_channels"])

    def forward(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """From [batch, 3, height, width] in -1 to 1, to scaled latents. `noise` has their shape, and draws them."""
        frames = pixels[:, :, None].expand(-1, -1, self.config["ffactor_temporal"], -1, -1)
        x = self.mid(self.down(self.conv_in(frames)))
        moments = self.conv_out(F.silu(self.norm_out(x)))
        mean, log_variance = (moments + _averaged(x, moments.shape[1]))[:, :, 0].chunk(2, dim=1)
        drawn = mean + (log_variance.clamp(-30, 20) / 2).exp() * noise
        return (drawn - (self.config.get("shift_factor") or 0)) * self.config["scaling_factor"]


class Decoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, widest = config, config["block_out_channels"][-1]
        self.conv_in, self.mid = _conv(config["latent_channels"], widest), Middle(widest)
        self.up, width = _levels(config, down=False)
        self.norm_out, self.conv_out = _norm(width), _conv(width, 3)

    def forward(self, latents: Tensor) -> Tensor:
        """The reverse of the encoder. It makes several frames, of which the last is the picture."""
        z = latents[:, :, None] / self.config["scaling_factor"] + (self.config.get("shift_factor") or 0)
        x = self.conv_in(z)
        x = self.up(self.mid(x + _repeated(z, x.shape[1])))
        return self.conv_out(F.silu(self.norm_out(x)))[:, :, -1]
