"""Mends text in the scripts of South and Southeast Asia, in which several glyphs make one cluster of characters.

Browsers give each cluster's characters as /ActualText. PDFium reports them in the place of the cluster's first glyph
alone, sometimes again for a later glyph, and takes the room of the other glyphs for spaces.
"""

from dataclasses import replace

import numpy as np

from triptych.documents.layer.glyphs import WRITTEN_SPACE, Glyphs
from triptych.documents.layer.visibility import Renderings

# In font sizes.
_MIN_SPACE = 0.19
_MIN_GUESSED_SPACE = 0.1
_SAMPLES = 32


def is_shaped(codes: np.ndarray) -> np.ndarray:
    """True for the scripts from Devanagari to Myanmar, and for Khmer."""
    return ((codes >= 0x900) & (codes < 0x10A0)) | ((codes >= 0x1780) & (codes < 0x1800))


def mend_clusters(glyphs: Glyphs, renderings: Renderings) -> Glyphs:
    if not is_shaped(glyphs.code).any():
        return glyphs
    glyphs = glyphs.select(~_is_repeat(glyphs))
    shaped = is_shaped(glyphs.code)
    rows = np.flatnonzero(shaped[1:] & shaped[:-1] & (glyphs.space_before[1:] != WRITTEN_SPACE)) + 1
    baseline = glyphs.origin[rows, 1]
    size = glyphs.size[rows]
    left = glyphs.ink[rows - 1, 2]
    right = glyphs.ink[rows, 0]
    # A space is a stretch with no ink.
    between = np.stack([left, baseline - 0.7 * size, right, baseline], 1)
    blank_share = (renderings.contrast(between, _SAMPLES).max(1) < 40).mean(1)
    space_before = glyphs.space_before.copy()
    least = np.where(space_before[rows], _MIN_GUESSED_SPACE, _MIN_SPACE) * size
    space_before[rows] = WRITTEN_SPACE * (blank_share * (right - left) > least)
    return replace(glyphs, space_before=space_before)


def _is_repeat(glyphs: Glyphs) -> np.ndarray:
    """True for a cluster's characters where they are given again, for a mark that stands over or under the cluster."""
    repeats = np.zeros(len(glyphs), bool)
    starts = np.flatnonzero(np.diff(glyphs.object) | np.diff(glyphs.origin, axis=0).any(1)) + 1
    recent: list[np.ndarray] = []
    for cluster in np.split(np.arange(len(glyphs)), starts):
        if len(cluster) < 2 or not is_shaped(glyphs.code[cluster]).all():
            continue
        for earlier in recent[-3:]:
            is_over = (
                glyphs.ink[cluster[0], 0] < glyphs.ink[earlier[-1], 2]
                and glyphs.ink[earlier[0], 0] < glyphs.ink[cluster[-1], 2]
            )
            repeats[cluster] |= is_over and np.array_equal(glyphs.code[cluster], glyphs.code[earlier])
        recent.append(cluster)
    return repeats
