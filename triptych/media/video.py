"""Samples a video's frames as a player shows them. It decodes only from the keyframe before each wanted frame."""

from bisect import bisect_left, insort
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from triptych.errors import BadRequest
from triptych.media.images import check_size
from triptych.media.recording import Recording, decoded
from triptych.runtime.devices.cores import stage_threads

# A video whose rate varies is read as if a player's screen were recorded at this rate, or more.
_SCREEN_RATE = 30.0


class Frame(NamedTuple):
    seconds: float
    pixels: np.ndarray  # uint8 [height, width, 3], upright


class Video:
    """A video, seen as `count` frames at a constant `rate`. `start` is the file's timestamp of the first frame."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        with recording.open() as container:
            track = recording.track(container, "video")
            self._time_base = float(track.time_base)
            rate = float(track.guessed_rate or _SCREEN_RATE)
            self._pixel_aspect_ratio = float(track.sample_aspect_ratio or 1)
        packets = recording.packets
        shown = [packet for packet in packets if not packet.hidden]
        if not shown:
            raise recording.refusal("the video has no frames.")
        self._pts = np.unique([packet.pts for packet in shown])
        self.start = float(self._pts[0] * self._time_base)
        times = self._pts * self._time_base - self.start
        last_duration = max(shown).duration * self._time_base
        # Containers round their timestamps, some to milliseconds.
        max_drift = np.abs(times - np.arange(len(times)) / rate).max()
        has_constant_rate = max_drift < min(0.5 / rate, 0.02) and last_duration < 1.5 / rate
        if has_constant_rate:
            self.seconds = len(times) / rate
            self.count = len(times)
            self.rate = rate
            self._times = np.arange(self.count) / rate
        else:
            self.seconds = float(times[-1]) + (last_duration or 1 / _SCREEN_RATE)
            self.count = max(len(times), round(self.seconds * _SCREEN_RATE))
            self.rate = self.count / self.seconds
            self._times = times
        recording.check_length(self.seconds, "video")
        # Each keyframe's pts and packet index, sorted by time. The first entry covers frames before any keyframe.
        keyframes = sorted((packet.pts, number) for number, packet in enumerate(packets) if packet.is_keyframe)
        self._keyframes = np.array([(min(packets).pts - 1, 0), *keyframes])

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        """`indices` must ascend. All frames have the size of the first."""
        asked = np.array(indices) / self.rate
        frame_indices = np.searchsorted(self._times, asked + 1e-4, "right") - 1
        size = previous = None
        frame_seconds = 0.0
        for seconds, frame in zip(asked, self._decode(self._pts[frame_indices]), strict=True):
            # A frame that stays on the screen may be sampled again. It then has the time that was asked for.
            if frame is not previous:
                size = size or self._display_size(frame)
                pixels = _upright(frame, _rgb(frame, *size))
                frame_seconds = seconds = self._times[max(np.searchsorted(self._pts, frame.pts, "right") - 1, 0)]
            previous = frame
            yield Frame(float(max(seconds, frame_seconds)), pixels)

    def _display_size(self, frame: Any) -> tuple[int, int]:
        size = max(round(frame.width * self._pixel_aspect_ratio), 1), frame.height
        check_size(*size, self.recording.limits.max_pixels, "video")
        return size

    def _decode(self, wanted: np.ndarray) -> Iterator[Any]:
        """Yields a frame for each pts. A damaged frame is replaced by the one before it, or else by the next."""
        # A row of `_keyframes` is a pts and a packet's index. Each wanted frame is decoded from the keyframe before it.
        starts = self._keyframes[np.searchsorted(self._keyframes[:, 0], wanted, "right") - 1, 1]
        done = 0
        last = None
        # The decoder calls this function as it goes, and skips ahead to the keyframe of the next wanted frame.
        with closing(self._decode_from(lambda: starts[done])) as frames:
            for frame in frames:
                while frame.pts >= wanted[done]:
                    is_missing = frame.pts > wanted[done]
                    keyframe_pts = self.recording.packets[starts[done]].pts
                    has_previous = last is not None and last.pts >= keyframe_pts
                    yield last if is_missing and has_previous else frame
                    done += 1
                    if done == len(wanted):
                        return
                last = frame
        if last is None:
            raise self.recording.refusal("the video is damaged: none of the frames that were tried can be decoded.")
        yield from [last] * (len(wanted) - done)

    def _decode_from(self, first_packet: Callable[[], int]) -> Generator[Any, None, None]:
        """Yields frames in display order. It skips packets before the index `first_packet()`, which may grow."""
        with self.recording.open() as container:
            track = self.recording.track(container, "video")
            codec = track.codec_context
            codec.thread_type = "AUTO"
            codec.thread_count = min(stage_threads(), 4)
            codec.options = self.recording.decoder_options
            skipped = False
            pending_pts: list[int] = []  # of the packets that the decoder has been given, sorted
            for index, packet in enumerate(chain(self.recording.demux(container, track), [None])):
                if index < first_packet():
                    skipped = True
                    pending_pts = []
                    continue
                if skipped and codec.is_open:
                    codec.flush_buffers()
                skipped = False
                if packet is not None:
                    packet.pts = self.recording.packets[index].pts
                    insort(pending_pts, packet.pts)
                for frame in decoded(codec, packet):
                    if frame.pts is None:
                        continue
                    if frame.key_frame:
                        del pending_pts[: bisect_left(pending_pts, frame.pts)]
                    # AVI stores only decoding times, so they are assigned to the frames in the order of output.
                    if pending_pts and container.format.name == "avi":
                        frame.pts = pending_pts.pop(0)
                    yield frame


def _rgb(frame: Any, width: int, height: int) -> np.ndarray:
    try:
        return frame.to_ndarray(width=width, height=height, format="rgb24")
    except OSError as error:
        raise BadRequest("the video's colour space is not supported. Convert it to BT.709.", "invalid_video") from error


def _upright(frame: Any, pixels: np.ndarray) -> np.ndarray:
    """The display matrix takes (x, y) to (ax + cy, bx + dy), which covers rotations and flips."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels = pixels.transpose(1, 0, 2)
        a, d = c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
