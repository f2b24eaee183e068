"""The sizes that Keye gives to images and frames, and which frames version 1.5 treats as fast."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.models.mrope.processor import check_aspect_ratio

# A token covers a square of pixels with this side.
SIDE = 28
AREA = SIDE**2
LEAST_TOKENS, MOST_TOKENS = 48, 768
_FAST_SHARE, _COMPARED_TOKENS = 0.3, 256
_ALIKE_COSINE, _ALIKE_SHARE = 0.7, 0.9


def fit(size: Sequence[int], least: float, most: float) -> tuple[int, int]:
    """The nearest height and width in whole tokens, or if its area is out of bounds, the nearest within them."""
    height, width = size[:2]
    check_aspect_ratio(height, width)
    rows, columns = max(round(height / SIDE), 1), max(round(width / SIDE), 1)
    if rows * columns * AREA > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(math.floor(side / shrink / SIDE), 1) for side in (height, width))
    elif rows * columns * AREA < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(side * grow / SIDE) for side in (height, width))
    return rows * SIDE, columns * SIDE


def scaled(pixels: np.ndarray, size: tuple[int, int], mode: str) -> Tensor:
    """uint8 [height, width, 3] to [1, 3, *size]."""
    return F.interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None], size, mode=mode, antialias=True)


def fast_frames(frames: Iterable[np.ndarray]) -> list[bool]:
    """A frame is fast if it looks like the last slow one."""
    fast, slow = [], None
    for pixels in frames:
        size = fit(pixels.shape, LEAST_TOKENS * AREA, _COMPARED_TOKENS * AREA)
        patches = F.unfold(_hsv(scaled(pixels, size, "bilinear")[0])[None], SIDE, stride=SIDE)[0]
        fast.append(slow is not None and _alike(slow, patches))
        slow = slow if fast[-1] else patches
    return fast


def slow_and_fast_sizes(size: Sequence[int], fast: list[bool], budget: int, most: int) -> list[tuple[int, int]]:
    """The largest sizes at which the frames have about `budget` tokens in all. `most` is for one frame."""

    def fast_tokens(slow_tokens: int) -> int:
        return max(int(_FAST_SHARE * slow_tokens), LEAST_TOKENS)

    def total(slow_tokens: int) -> int:
        return (len(fast) - sum(fast)) * slow_tokens + sum(fast) * fast_tokens(slow_tokens)

    limit = LEAST_TOKENS + bisect_right(range(LEAST_TOKENS, most), budget, key=total)
    slow = fit(size, LEAST_TOKENS * AREA, limit * AREA)
    return [slow, fit(size, LEAST_TOKENS * AREA, fast_tokens(slow[0] * slow[1] // AREA) * AREA)]


def _alike(first: Tensor, second: Tensor) -> bool:
    """Both are [values, patches]. Patches that are black in both do not count, so two black frames are alike."""
    lit = first.any(0) | second.any(0)
    close = F.cosine_similarity(first, second, dim=0)[lit] > _ALIKE_COSINE
    return not lit.any() or int(close.sum()) / len(close) >= _ALIKE_SHARE


def _hsv(rgb: Tensor) -> Tensor:
    """In OpenCV's 8-bit scale, where hue runs to 180."""
    red, green, blue = rgb = rgb.float()
    value = rgb.amax(0)
    spread = value - rgb.amin(0)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    )
    hue = (30 * sixths / spread.clamp(min=1) + 0.5).floor() % 180
    return torch.stack((hue, (255 * spread / value.clamp(min=1) + 0.5).floor(), value))
