"""A video's frames as a player shows them, decoding only what leads up to those that are wanted."""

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
    """`count` frames at a steady `rate`. `start` is the file's own time at the first one."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        with recording.open() as container:
            track = recording.track(container, "video")
            self._tick, rate = float(track.time_base), float(track.guessed_rate or _SCREEN_RATE)
            self._stretch = float(track.sample_aspect_ratio or 1)
        packets = recording.packets
        shown = [packet for packet in packets if not packet.hidden]
        if not shown:
            raise recording.refusal("the video has no frames.")
        self._pts = np.unique([packet.pts for packet in shown])
        self.start = float(self._pts[0] * self._tick)
        times = self._pts * self._tick - self.start
        # Containers round their times, some to milliseconds.
        self._steady = bool(np.abs(times - np.arange(len(times)) / rate).max() < min(0.5 / rate, 0.02))
        last = max(shown).length * self._tick
        self._steady &= last < 1.5 / rate
        self.seconds = len(times) / rate if self._steady else float(times[-1]) + (last or 1 / _SCREEN_RATE)
        recording.check_length(self.seconds, "video")
        self.count = len(times) if self._steady else max(len(times), round(self.seconds * _SCREEN_RATE))
        self.rate = rate if self._steady else self.count / self.seconds
        self._times = np.arange(self.count) / rate if self._steady else times
        # By time, each key frame's pts and its number among the packets.
        keys = sorted((packet.pts, number) for number, packet in enumerate(packets) if packet.key)
        self._keys = np.array([(min(packets).pts - 1, 0), *keys])

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        """`indices` ascend. All frames have the size of the first."""
        asked = np.array(indices) / self.rate
        places = np.searchsorted(self._times, asked + 1e-4, "right") - 1
        size, previous, own = None, None, 0.0
        for seconds, frame in zip(asked, self._decode(self._pts[places]), strict=True):
            # A frame that stays on the screen is seen again later.
            if frame is not previous:
                size = size or self._shown_size(frame)
                pixels = _upright(frame, _rgb(frame, *size))
                own = seconds = self._times[max(np.searchsorted(self._pts, frame.pts, "right") - 1, 0)]
            previous = frame
            yield Frame(float(max(seconds, own)), pixels)

    def _shown_size(self, frame: Any) -> tuple[int, int]:
        size = max(round(frame.width * self._stretch), 1), frame.height
        check_size(*size, self.recording.limits.max_pixels, "video")
        return size

    def _decode(self, wanted: np.ndarray) -> Iterator[Any]:
        """A frame for each pts. In place of a lost one comes the one before it, or else the next."""
        starts = self._keys[np.searchsorted(self._keys[:, 0], wanted, "right") - 1, 1]
        done, last = 0, None
        with closing(self._from(lambda: starts[done])) as frames:
            for frame in frames:
                while frame.pts >= wanted[done]:
                    just_before = last is not None and last.pts >= self.recording.packets[starts[done]].pts
                    yield last if frame.pts > wanted[done] and just_before else frame
                    if (done := done + 1) == len(wanted):
                        return
                last = frame
        if last is None:
            raise self.recording.refusal("the video is damaged: none of the frames that were tried can be decoded.")
        yield from [last] * (len(wanted) - done)

    def _from(self, first: Callable[[], int]) -> Generator[Any, None, None]:
        """Frames in the order of showing. It skips the packets before number `first()`, which may rise meanwhile."""
        with self.recording.open() as container:
            track = self.recording.track(container, "video")
            codec, skipped, fed = track.codec_context, False, list[int]()
            codec.thread_type, codec.thread_count = "AUTO", min(stage_threads(), 4)
            codec.options = self.recording.decoder_options
            for index, packet in enumerate(chain(self.recording.demux(container, track), [None])):
                if index < first():
                    skipped, fed = True, []
                    continue
                if skipped and codec.is_open:
                    codec.flush_buffers()
                skipped = False
                if packet is not None:
                    packet.pts = self.recording.packets[index].pts
                    insort(fed, packet.pts)
                for frame in (frame for frame in decoded(codec, packet) if frame.pts is not None):
                    del fed[: bisect_left(fed, frame.pts) if frame.key_frame else 0]
                    # AVI has only the order of decoding, so its times go to the frames in the order that they come.
                    if fed and container.format.name == "avi":
                        frame.pts = fed.pop(0)
                    yield frame


def _rgb(frame: Any, width: int, height: int) -> np.ndarray:
    try:
        return frame.to_ndarray(width=width, height=height, format="rgb24")
    except OSError as error:
        raise BadRequest("the video's colour space is not supported. Convert it to BT.709.", "invalid_video") from error


def _upright(frame: Any, pixels: np.ndarray) -> np.ndarray:
    """The display matrix takes (x, y) to (ax + cy, bx + dy), which covers turns and mirrors."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
