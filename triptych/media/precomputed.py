"""Embeddings that a caller brings, in the form that our encoder would have given them."""

import hashlib

import numpy as np

from triptych.errors import BadRequest
from triptych.types import Embeddings, MediaInfo, Precomputed


def adopt(given: Precomputed) -> tuple[MediaInfo, Embeddings]:
    """Checks all that does not depend on the model."""
    rows, clip = np.ascontiguousarray(given.rows), given.clip
    if rows.ndim != 2 or not rows.size or rows.dtype not in (np.float16, np.float32):
        raise _refusal(f"must be float16 or float32 [tokens, width], and are {rows.dtype} {list(rows.shape)}")
    if not np.isfinite(rows).all():
        raise _refusal("have values that are not finite")
    if clip:
        numbers = [clip.step_seconds, clip.seconds, clip.sound_tokens, *(step.seconds for step in clip.steps)]
        sides = [side for step in clip.steps for side in (step.rows, step.columns)]
        if given.grid or min(sides, default=0) < 1 or not all(0 <= number < 1e6 for number in numbers):
            raise _refusal("of a video need steps with rows, columns and times, and no grid")
    elif len(given.grid) != 2 or min(given.grid) < 0:
        raise _refusal("of an image need a grid of rows and columns")
    digest = hashlib.sha256(repr((rows.shape, rows.dtype, given.grid, clip)).encode())
    digest.update(rows.data)
    media_info = MediaInfo(digest.hexdigest(), given.grid, len(rows), clip=clip)
    return media_info, Embeddings(rows.view(np.uint8), rows.dtype.name)


def _refusal(cause: str) -> BadRequest:
    return BadRequest(f"the embeddings {cause}.", "invalid_value")
