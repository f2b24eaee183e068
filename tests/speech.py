"""Speech that espeak-ng makes at test time, and files of it as people save them."""

import io
import shutil
import subprocess
import tempfile
import wave
from functools import cache
from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest

RATE = 16_000


@cache
def speak(text: str, voice: str = "en-us") -> bytes:
    """A mono WAV file at 16 kHz. The test is skipped if espeak-ng is not on the PATH."""
    if not shutil.which("espeak-ng"):
        pytest.skip("it needs espeak-ng")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, "--stdin"], input=text.encode(), check=True)
        with av.open(path) as file:
            resampler = av.AudioResampler("flt", "mono", RATE)
            frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
    return wav(np.concatenate([frame.to_ndarray()[0] for frame in frames]))


def story(sentences: int) -> str:
    """Up to 120 different sentences, of about four seconds each."""
    people = ["The doctor", "My brother", "Our teacher", "A young woman", "The old man"]
    deeds = ["opened the window", "read the newspaper", "walked to the station", "made some coffee"]
    times = ["in the morning", "after the meeting", "on a cold day", "before dinner", "last summer", "at midnight"]
    every = [f"{person} {deed} {time}." for person, deed, time in product(people, deeds, times)]
    return " ".join(every[number * 37 % len(every)] for number in range(sentences))


def wav(sound: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return buffer.getvalue()


def samples(data: bytes) -> np.ndarray:
    """Of a file from `speak` or `wav`."""
    with wave.open(io.BytesIO(data)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15


def silence(seconds: float) -> np.ndarray:
    return np.zeros(round(seconds * RATE), np.float32)


def saved_as(data, container, codec, rate=44_100, layout="stereo", video=False, delay=0.0, options=None) -> bytes:
    """A file from `speak` in another format. With `video` it has a picture, which starts `delay` seconds earlier."""
    sound = samples(data)
    buffer = io.BytesIO()
    with av.open(buffer, "w", container, options=options) as file:
        track = file.add_stream(codec, rate, layout=layout)
        if video:
            picture = file.add_stream("mpeg4", 2, width=64, height=48)
            for number in range(int(2 * (delay + len(sound) / RATE))):
                frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), number % 256, np.uint8))
                file.mux(picture.encode(frame))
            file.mux(picture.encode())
        frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        frame.sample_rate = RATE
        frame.pts = round(delay * RATE)
        file.mux(track.encode(frame))
        file.mux(track.encode())
    return buffer.getvalue()
