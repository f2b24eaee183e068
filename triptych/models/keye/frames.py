"""The sizes that Keye gives to images and frames, and which frames version 1.5 treats as fast."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.models.multimodal import check_aspect_ratio

# A token covers a square of pixels with this side.
TOKEN_SIDE = 28
TOKEN_AREA = TOKEN_SIDE**2
MIN_FRAME_TOKENS = 48
MAX_FRAME_TOKENS = 768
# A fast frame gets this share of a slow frame's tokens.
_FAST_SHARE = 0.3
# Frames are compared at this size. They are similar if this share of their patches exceeds this cosine similarity.
_COMPARED_TOKENS = 256
_SIMILAR_SHARE = 0.9
_SIMILAR_COSINE = 0.7


def smart_resize(size: Sequence[int], min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """The nearest height and width in whole tokens, or if its area is out of bounds, the nearest within them."""
    height, width = size[:2]
    check_aspect_ratio(height, width)
    rows, columns = max(round(height / TOKEN_SIDE), 1), max(round(width / TOKEN_SIDE), 1)
    if rows * columns * TOKEN_AREA > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        rows, columns = (max(math.floor(side / shrink / TOKEN_SIDE), 1) for side in (height, width))
    elif rows * columns * TOKEN_AREA < min_pixels:
        grow = math.sqrt(min_pixels / (height * width))
        rows, columns = (math.ceil(side * grow / TOKEN_SIDE) for side in (height, width))
    return rows * TOKEN_SIDE, columns * TOKEN_SIDE


def resize_frame(pixels: np.ndarray, size: tuple[int, int], mode: str) -> Tensor:
    """Resizes uint8 [height, width, 3] to [1, 3, *size]."""
    return F.interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None], size, mode=mode, antialias=True)


def fast_frames(frames: Iterable[np.ndarray]) -> list[bool]:
    """A frame is fast if it barely differs from the last slow frame. The first frame is slow."""
    fast = []
    last_slow = None
    for pixels in frames:
        size = smart_resize(pixels.shape, MIN_FRAME_TOKENS * TOKEN_AREA, _COMPARED_TOKENS * TOKEN_AREA)
        patches = F.unfold(_hsv(resize_frame(pixels, size, "bilinear")[0])[None], TOKEN_SIDE, stride=TOKEN_SIDE)[0]
        is_fast = last_slow is not None and _are_similar(last_slow, patches)
        fast.append(is_fast)
        if not is_fast:
            last_slow = patches
    return fast


def slow_and_fast_sizes(size: Sequence[int], fast: list[bool], budget: int, max_tokens: int) -> list[tuple[int, int]]:
    """The largest sizes at which the frames have about `budget` tokens in all. `max_tokens` bounds one frame."""

    def fast_tokens(slow_tokens: int) -> int:
        return max(int(_FAST_SHARE * slow_tokens), MIN_FRAME_TOKENS)

    def total(slow_tokens: int) -> int:
        return (len(fast) - sum(fast)) * slow_tokens + sum(fast) * fast_tokens(slow_tokens)

    limit = MIN_FRAME_TOKENS + bisect_right(range(MIN_FRAME_TOKENS, max_tokens), budget, key=total)
    slow = smart_resize(size, MIN_FRAME_TOKENS * TOKEN_AREA, limit * TOKEN_AREA)
    return [
        slow,
        smart_resize(size, MIN_FRAME_TOKENS * TOKEN_AREA, fast_tokens(slow[0] * slow[1] // TOKEN_AREA) * TOKEN_AREA),
    ]


def _are_similar(first: Tensor, second: Tensor) -> bool:
    """Each is [values, patches]. Patches that are black in both do not count, so two black frames are similar."""
    not_black = first.any(0) | second.any(0)
    close = F.cosine_similarity(first, second, dim=0)[not_black] > _SIMILAR_COSINE
    return not not_black.any() or int(close.sum()) / len(close) >= _SIMILAR_SHARE


def _hsv(rgb: Tensor) -> Tensor:
    """Converts to HSV in OpenCV's 8-bit scale, where hue runs to 180."""
    rgb = rgb.float()
    red, green, blue = rgb
    value = rgb.amax(0)
    chroma = value - rgb.amin(0)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = (30 * sixths / chroma.clamp(min=1) + 0.5).floor() % 180
    return torch.stack((hue, (255 * chroma / value.clamp(min=1) + 0.5).floor(), value))
