"""Videos and sounds that the tests make themselves."""

import io
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

from tests.pictures import noise

RATE = 16_000


@dataclass(frozen=True, eq=False)
class Clip:
    """A lossless recording as a part of a message, with what it holds. `options` are those of a `video_url`."""

    frames: np.ndarray | None
    sound: np.ndarray | None = None
    rate: int = 8
    options: dict = field(default_factory=dict)

    @property
    def kind(self):
        return "audio" if self.frames is None else "video"

    @cached_property
    def data(self):
        if self.frames is None:
            return write(sound=self.sound, format="wav")
        return write(self.frames, self.rate, "ffv1", "matroska", "bgr0", sound=self.sound)


def scenes(seed, count, size=(90, 60), lasting=5):
    """Each scene has colours of its own, and drifts a little from frame to frame."""
    frames = []
    for index in range(count):
        base = np.asarray(noise((seed, index // lasting), (4, 3)).resize(size))
        frames.append(np.roll(base * (np.arange(3) == index // lasting % 3), index % lasting, axis=1))
    return np.stack(frames)


def tones(seed, seconds, rate=RATE):
    """int16 samples."""
    random, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitch = random.uniform(200, 3000, int(seconds * 4) + 1)[(times * 4).astype(int)]
    return (8000 * np.sin(2 * np.pi * pitch * times)).astype(np.int16)


def write(
    frames=(), rate=10, codec="libx264", format="mp4", pixels="yuv420p", times=None, options=None, muxer=None,
    sound=None, sound_codec="pcm_s16le", sound_rate=RATE, sound_start=0, prepare=lambda track: None,
):  # fmt: skip
    """`times` are the frames' own, in seconds. `sound` is [samples] or [channels, samples]."""
    import av  # Here, so that tests without clips run where PyAV is missing.

    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxer or {}) as container:
        tracks = []
        if len(frames):
            video = container.add_stream(codec, rate, options=options or {})
            video.height, video.width, video.pix_fmt = *frames[0].shape[:2], pixels
            tick = video.codec_context.time_base = 1 / Fraction(1000 if times else rate)
            prepare(video)
            tracks.append(video)
        if sound is not None:
            sound = np.atleast_2d(sound)
            layout = ["mono", "stereo"][len(sound) - 1]
            tracks.append(audio := container.add_stream(sound_codec, sound_rate, layout=layout))
        packets = []
        for index, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, "rgb24")
            frame.pts, frame.time_base = round(times[index] * 1000) if times else index, tick
            packets += video.encode(frame)
        for at in range(0, 0 if sound is None else sound.shape[1], 4096):
            frame = av.AudioFrame.from_ndarray(sound[:, at : at + 4096].copy(), "s16p", layout)
            frame.sample_rate, frame.time_base = sound_rate, Fraction(1, sound_rate)
            frame.pts = at + round(sound_start * sound_rate)
            packets += audio.encode(frame)
        container.mux(packets + [packet for track in tracks for packet in track.encode()])
    return file.getvalue()
