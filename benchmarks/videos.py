"""Synthetic H.264 videos."""

import io
from typing import Any

import av
import numpy as np

from benchmarks.client import new_images

RATE, _SCENE_SECONDS = 30, 5


def new_video(random: np.random.Generator, seconds: int, size: tuple[int, int]) -> bytes:
    """A picture that pans, and is cut to another every five seconds. After ten seconds, the same packets repeat."""
    file, length = io.BytesIO(), min(seconds, 2 * _SCENE_SECONDS) * RATE
    scenes = [np.asarray(image) for image in new_images(random, 2, size)]
    with av.open(file, "w", "mp4") as container:
        track: Any = container.add_stream("libx264", RATE, options={"preset": "veryfast", "crf": "30"})
        track.width, track.height = size
        packets = []
        for index in range(length):
            frame = av.VideoFrame.from_ndarray(np.roll(scenes[index // (_SCENE_SECONDS * RATE)], 2 * index, 1), "rgb24")
            frame.pts = index
            packets += track.encode(frame)
        packets += track.encode()
        for start in range(0, seconds * RATE, length):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = track, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts = packet.pts + start, packet.dts + start
                container.mux(copy)
    return file.getvalue()
