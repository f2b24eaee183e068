"""A transcript, and the values that pass between the stages that make it."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from triptych.transcription import subtitles


class Word(BaseModel):
    word: str
    start: float
    end: float


class Segment(BaseModel):
    """A phrase, with its times in seconds. The fields after `text` are Whisper's, and most describe its window."""

    start: float
    end: float
    text: str
    seek: int = 0
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class Transcript(BaseModel):
    """`language` is the code of the spoken language, such as "en". It is None if none was given, and nothing said."""

    text: str
    language: str | None
    duration: float
    segments: list[Segment] = []
    words: list[Word] = []
    language_name: str | None = None

    def srt(self) -> str:
        return subtitles.srt(self._cues)

    def vtt(self) -> str:
        return subtitles.vtt(self._cues)

    @property
    def _cues(self) -> list[subtitles.Cue]:
        return [subtitles.Cue(segment.start, segment.end, segment.text) for segment in self.segments]


@dataclass(frozen=True)
class TranscribeOptions:
    """As the user gave them."""

    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    word_timestamps: bool = False
    translate: bool = False


@dataclass(frozen=True)
class Language:
    code: str
    name: str


@dataclass(frozen=True)
class DecodingParams:
    """The options, checked against the model. Without a `language`, the decoder detects it."""

    language: Language | None
    prompt_tokens: list[int]
    temperature: float
    word_timestamps: bool
    translate: bool


@dataclass(frozen=True)
class AudioInfo:
    """A frame is one row of the spectrogram. `audible` has a flag for each frame of the recording."""

    duration: float
    audible: np.ndarray
    window_frames: int


@dataclass(frozen=True)
class Window:
    """What the model hears at once: 30 seconds from the frame `seek`, of which `frames` are not padding."""

    seek: int
    frames: int
    recording_seconds: float


@dataclass(frozen=True)
class WindowOutput:
    """The next window begins `advance` frames after this one. `text` keeps its leading space."""

    text: str
    language: Language | None
    segments: list[Segment]
    words: list[Word]
    advance: int
