"""Which of a video's frames a model sees."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from triptych.media.video import Video


def library_frames(processor: Any, video: Video, fps: float, most: int, **options: Any) -> list[int]:
    """A transformers video processor's own choice, thinned to at most `most`."""
    from transformers.video_utils import VideoMetadata

    # Some processors choose nothing from a video of one frame.
    if video.count == 1:
        return [0]
    facts = VideoMetadata(total_num_frames=video.count, fps=video.rate, duration=video.seconds)
    chosen = np.asarray(processor.sample_frames(facts, fps=fps, **options)).clip(max=video.count - 1)
    return thinned(chosen.tolist() or [0], most)


def thinned(indices: Sequence[int], most: int) -> list[int]:
    """Evenly, from the first to the last."""
    return list(indices) if len(indices) <= most else spread(indices[0], indices[-1], most)


def spread(first: int, last: int, count: int) -> list[int]:
    return list(np.linspace(first, last, count).round().astype(int).tolist())
