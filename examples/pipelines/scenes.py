"""Turns a video into a transcript, with a description of each scene. See docs/example-scenes.md."""

import asyncio
import io
from dataclasses import dataclass

import av
import numpy as np
from pydantic import BaseModel

from triptych import BadRequest, File, Models


@dataclass
class Shot:
    start: float
    end: float
    still: File


@dataclass
class Cuts:
    shots: list[Shot]
    has_sound: bool


class Scene(BaseModel):
    start: float
    end: float
    description: str
    speech: str


class Video(BaseModel):
    transcript: str
    subtitles: str
    scenes: list[Scene]


async def scenes(models: Models, video: File) -> Video:
    """What is said in a video, and what each of its scenes shows."""
    cuts = await models["cuts"](video)
    prompt = "Describe this picture in one sentence."
    async with asyncio.TaskGroup() as calls:
        hearing = calls.create_task(models["whisper"].transcribe(video)) if cuts.has_sound else None
        looks = [
            calls.create_task(models["vision"].chat([shot.still, prompt], detail="low", max_tokens=48, temperature=0))
            for shot in cuts.shots
        ]
    transcript = hearing.result() if hearing else None
    speech: list[list[str]] = [[] for _ in cuts.shots]
    for segment in transcript.segments if transcript else ():
        middle = (segment.start + segment.end) / 2
        speech[sum(shot.start <= middle for shot in cuts.shots[1:])].append(segment.text.strip())
    return Video(
        transcript=transcript.text if transcript else "",
        subtitles=transcript.srt() if transcript else "",
        scenes=[
            Scene(start=shot.start, end=shot.end, description=look.result().strip(), speech=" ".join(said))
            for shot, look, said in zip(cuts.shots, looks, speech, strict=True)
        ],
    )


class CutFinder:
    """A stage that finds where a video's picture changes at once. It decodes every frame, so it scales by itself."""

    def __init__(self, threshold: float = 30, min_seconds: float = 1) -> None:
        """A frame begins a shot if its pixels differ from the last frame's by `threshold` of 255, on average."""
        self._threshold = threshold
        self._min_seconds = min_seconds

    def __call__(self, videos: list[File]) -> list[Cuts]:
        try:
            return [self._cuts(video) for video in videos]
        except av.FFmpegError as error:
            raise BadRequest(f"the video cannot be decoded: {error.strerror}.") from None

    def _cuts(self, video: File) -> Cuts:
        shots: list[Shot] = []
        # With these, FFmpeg refuses a playlist, which would make it open other files and URLs.
        options = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf", "protocol_whitelist": "none"}
        with av.open(io.BytesIO(video.data), "r", options=options) as container:
            previous = np.zeros(())
            for frame in container.decode(video=0) if container.streams.video else ():
                seconds = round(frame.time or 0, 2)
                thumbnail = frame.to_ndarray(width=64, height=36, format="rgb24").astype(np.int16)
                is_cut = np.abs(thumbnail - previous).mean() > self._threshold
                if not shots or (is_cut and seconds - shots[-1].start >= self._min_seconds):
                    if shots:
                        shots[-1].end = seconds
                    shots.append(Shot(seconds, seconds, still_of(frame)))
                shots[-1].end = seconds
                previous = thumbnail
            if not shots:
                raise BadRequest("the file has no video.")
            return Cuts(shots, has_sound=bool(container.streams.audio))


def still_of(frame: av.VideoFrame) -> File:
    image = frame.to_image().rotate(frame.rotation, expand=True)
    image.thumbnail((512, 512))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=90)
    return File(jpeg.getvalue(), "still.jpg")
