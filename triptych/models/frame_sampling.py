"""Which of a video's frames a model sees."""

from typing import Any

import numpy as np

from triptych.media.video import Video


def sample_frames(video_processor: Any, video: Video, fps: float, max_frames: int, **options: Any) -> list[int]:
    """The frames that a transformers video processor chooses, or `max_frames` over the same span if those are fewer."""
    from transformers.video_utils import VideoMetadata

    # Some processors choose nothing from a video of one frame.
    if video.count == 1:
        return [0]
    metadata = VideoMetadata(total_num_frames=video.count, fps=video.rate, duration=video.seconds)
    chosen = np.asarray(video_processor.sample_frames(metadata, fps=fps, **options))
    indices: list[int] = chosen.clip(max=video.count - 1).tolist() or [0]
    if len(indices) > max_frames:
        return evenly_spaced(indices[0], indices[-1], max_frames)
    return indices


def evenly_spaced(first: int, last: int, count: int) -> list[int]:
    return list(np.linspace(first, last, count).round().astype(int).tolist())
