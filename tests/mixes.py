"""Seeded random mixes of text and media layouts, and what the references need to know of them."""

import random

import numpy as np
import torch

from triptych.models.qwen_omni.processor import audio_tokens
from triptych.types import ChatOptions, ClipInfo, MediaInfo, Message, VideoStep

MIXES = 20


def mix(processor, seed):
    """The media, and the family's prompt for them. In one mix, all videos have sound or none has."""
    draw, reads = random.Random(seed), processor.model.family_spec.modalities
    with_sound, varies = "audio" in reads and draw.random() < 0.5, type(processor).__name__ == "Keye15Processor"

    def media_info(kind):
        size = draw.randint(1, 5), draw.randint(1, 5)
        if kind == "image":
            return MediaInfo("", size, size[0] * size[1])
        sound = audio_tokens(draw.randint(3, 1500)) if kind == "audio" or with_sound else 0
        seconds = draw.choice([0.1, 0.5, 1.0, 2 / 3, 5.0, draw.uniform(0.1, 4)])
        fast = [
            varies and index > 0 and draw.random() < 0.5 for index in range(draw.randint(1, 12) * (kind == "video"))
        ]
        steps = tuple(VideoStep(*((1, 2) if f else size), index * seconds, f) for index, f in enumerate(fast))
        return MediaInfo(
            "", (), sum(s.rows * s.columns for s in steps) + sound, clip=ClipInfo(steps, seconds, 0, sound)
        )

    media = [media_info(draw.choice(reads)) for _ in range(draw.randint(1, 5))]
    parts = [part for each in media for part in ["a" * draw.randint(0, 9), each] if part]
    return media, processor.prompt([Message("user", tuple(parts))], ChatOptions())


def patch_grids(media_info):
    """[runs, 3]: steps, rows and columns of patches, for each run of steps of one size."""
    sizes = [(step.rows, step.columns) for step in media_info.clip.steps] if media_info.clip else [media_info.grid]
    runs = [(len(sizes), *sizes[0])] if len(set(sizes)) == 1 else [(1, *size) for size in sizes]
    return torch.from_numpy(np.array(runs) * (1, 2, 2))
