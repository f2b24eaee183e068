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
    """How a family places a video."""

    block_per_step: bool = False  # each time step is placed as an image is; otherwise the video is one block
    per_second: float | None = None  # time positions; without it, one for each step
    ignores_time: bool = False  # text resumes after a block's height and width, however far its time reaches
    chunk_seconds: float = 0.0  # sound and frames alternate in chunks of this length


class _Block(NamedTuple):
    """`offsets` is [3, tokens]. It begins `lead` tokens before its first row, and covers `rows` of a medium's."""

    offsets: np.ndarray
    advance: int
    rows: int
    lead: int = 0


def positions(length: int, media: Sequence[tuple[MediaInfo, np.ndarray]], rule: MRopeRule) -> np.ndarray:
    """[3, length]. Each medium comes with the indices of its placeholders. Decoding goes on from the largest + 1."""
    out, done, position = np.empty((3, length), np.int64), 0, 0
    for media_info, indices in media:
        row = 0
        for block in _blocks(media_info, rule):
            start = int(indices[row]) - block.lead
            out[:, done:start] = position + np.arange(start - done)
            position, done = position + start - done, start + block.offsets.shape[1]
            out[:, start:done] = position + block.offsets
            position, row = position + block.advance, row + block.rows
    out[:, done:] = position + np.arange(length - done)
    return out


def interleaving(clip: ClipInfo, rule: MRopeRule) -> np.ndarray:
    """For a video with sound, its rows in the order of the prompt."""
    return np.argsort(_turns(clip, rule), kind="stable")


def _blocks(media_info: MediaInfo, rule: MRopeRule) -> Iterator[_Block]:
    clip = media_info.clip or ClipInfo((VideoStep(media_info.grid[0], media_info.grid[1], 0.0),))
    if not clip.steps:
        return  # Sound alone is placed as text is.
    if clip.sound_tokens:
        yield _with_sound(clip, rule)
        return
    for steps in [(step,) for step in clip.steps] if rule.block_per_step else [clip.steps]:
        offsets = _grid(steps, clip.step_seconds, rule)
        yield _Block(offsets, int(offsets[int(rule.ignores_time) :].max()) + 1, offsets.shape[1])


def _grid(steps: Sequence[VideoStep], step_seconds: float, rule: MRopeRule) -> np.ndarray:
    offsets = np.indices((len(steps), steps[0].rows, steps[0].columns)).reshape(3, -1)
    if rule.per_second:
        # In float32, as the models were trained: a product that should be whole may fall just short.
        offsets[0] = offsets[0].astype(np.float32) * np.float32(step_seconds) * np.float32(rule.per_second)
    return offsets


def _turns(clip: ClipInfo, rule: MRopeRule) -> np.ndarray:
    """For each row, twice the number of its chunk, and one more for sound."""
    size, turns = int((rule.per_second or 1) * rule.chunk_seconds), []
    for is_sound, times in enumerate((_grid(clip.steps, clip.step_seconds, rule)[0], np.arange(clip.sound_tokens))):
        # No chunk is empty: after a gap, each token opens the next one, until they have caught up.
        count = np.arange(len(times))
        turns.append(2 * (np.minimum.accumulate(times // size - count) + count) + is_sound)
    return np.concatenate(turns)


def _with_sound(clip: ClipInfo, rule: MRopeRule) -> _Block:
    """Both start from one origin. The sound's two markers share the positions of the video's, just outside them."""
    turns, sound = _turns(clip, rule), np.broadcast_to(np.arange(clip.sound_tokens), (3, clip.sound_tokens))
    offsets = np.concatenate((_grid(clip.steps, clip.step_seconds, rule), sound), axis=1)
    end = int(offsets[:, turns == turns.max()].max()) + 1
    marked = np.pad(offsets[:, interleaving(clip, rule)], ((0, 0), (1, 1)), constant_values=(-1, end))
    return _Block(marked, end, len(turns), lead=1)
