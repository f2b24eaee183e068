"""M-RoPE positions for every family: one algorithm, with their differences as data.

Text advances time, height and width together. A block of media is a grid on those axes, offset by the position at
which it begins.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triptych.types import ClipInfo, MediaInfo, VideoStep


@dataclass(frozen=True)
class MRopeRule:
    """How a family assigns positions to a video."""

    # Each time step is placed as an image is. Otherwise the whole video is one block.
    block_per_step: bool = False
    # Time positions per second. If None, time advances by one for each step.
    per_second: float | None = None
    # Text resumes after a block's height and width, however far its time axis reaches.
    ignores_time: bool = False
    # Audio and frames alternate in chunks of this length.
    chunk_seconds: float = 0.0


class _Block(NamedTuple):
    offsets: np.ndarray  # [3, tokens], relative to the block's first position
    advance: int  # how far it moves the position of the text that follows
    rows: int  # how many of the image's or clip's placeholders it covers
    lead: int = 0  # how many tokens it begins before its first placeholder


def positions(length: int, media: Sequence[tuple[MediaInfo, np.ndarray]], rule: MRopeRule) -> np.ndarray:
    """Returns [3, length]. Each image or clip comes with the indices of its placeholders in the prompt.

    Decoding continues from the largest position + 1.
    """
    out = np.empty((3, length), np.int64)
    done = 0  # the number of tokens that have their positions
    position = 0
    for media_info, indices in media:
        row = 0
        for block in _blocks(media_info, rule):
            start = int(indices[row]) - block.lead
            out[:, done:start] = position + np.arange(start - done)
            position += start - done
            done = start + block.offsets.shape[1]
            out[:, start:done] = position + block.offsets
            position += block.advance
            row += block.rows
    out[:, done:] = position + np.arange(length - done)
    return out


def interleaving(clip: ClipInfo, rule: MRopeRule) -> np.ndarray:
    """For a video with audio, the indices of its embeddings in the order in which the prompt has them."""
    return np.argsort(_chunk_keys(clip, rule), kind="stable")


def _blocks(media_info: MediaInfo, rule: MRopeRule) -> Iterator[_Block]:
    clip = media_info.clip or ClipInfo((VideoStep(media_info.grid[0], media_info.grid[1], 0.0),))
    if not clip.steps:
        return  # Audio alone is placed as text is.
    if clip.sound_tokens:
        yield _block_with_audio(clip, rule)
        return
    groups = [(step,) for step in clip.steps] if rule.block_per_step else [clip.steps]
    for steps in groups:
        offsets = _grid(steps, clip.step_seconds, rule)
        counted_axes = offsets[1:] if rule.ignores_time else offsets
        yield _Block(offsets, int(counted_axes.max()) + 1, offsets.shape[1])


def _grid(steps: Sequence[VideoStep], step_seconds: float, rule: MRopeRule) -> np.ndarray:
    offsets = np.indices((len(steps), steps[0].rows, steps[0].columns)).reshape(3, -1)
    if rule.per_second:
        # In float32, as the models were trained: a product that should be whole may fall just short.
        offsets[0] = offsets[0].astype(np.float32) * np.float32(step_seconds) * np.float32(rule.per_second)
    return offsets


def _chunk_keys(clip: ClipInfo, rule: MRopeRule) -> np.ndarray:
    """A sort key for each embedding: twice the index of its chunk, plus one if it is audio."""
    chunk_size = int((rule.per_second or 1) * rule.chunk_seconds)
    video_times = _grid(clip.steps, clip.step_seconds, rule)[0]
    keys = []
    for is_audio, times in enumerate((video_times, np.arange(clip.sound_tokens))):
        # No chunk is empty: after a gap, each token opens the next one, until they have caught up.
        count = np.arange(len(times))
        keys.append(2 * (np.minimum.accumulate(times // chunk_size - count) + count) + is_audio)
    return np.concatenate(keys)


def _block_with_audio(clip: ClipInfo, rule: MRopeRule) -> _Block:
    """Frames and audio start from one origin. The audio's start and end markers get the video markers' positions."""
    keys = _chunk_keys(clip, rule)
    audio = np.broadcast_to(np.arange(clip.sound_tokens), (3, clip.sound_tokens))
    offsets = np.concatenate((_grid(clip.steps, clip.step_seconds, rule), audio), axis=1)
    end = int(offsets[:, keys == keys.max()].max()) + 1
    marked = np.pad(offsets[:, interleaving(clip, rule)], ((0, 0), (1, 1)), constant_values=(-1, end))
    return _Block(marked, end, len(keys), lead=1)
