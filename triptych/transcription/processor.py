"""The `media` stage's part of a transcription: it checks the options, and turns a file into a spectrogram."""

import numpy as np

from triptych.errors import invalid, unsupported
from triptych.media.audio import read_audio
from triptych.media.recording import Recording
from triptych.models.model import Model
from triptych.settings import Limits
from triptych.transcription.types import AudioInfo, DecodingParams, Language, TranscribeOptions
from triptych.transcription.whisper.config import HOP_SAMPLES, SAMPLE_RATE, WhisperConfig
from triptych.transcription.whisper.spectrogram import log_mel
from triptych.transcription.whisper.vocabulary import Vocabulary

# A frame whose peak is below this, which is 80 dB under full scale, is silent.
_SILENCE = 1e-4


class SpeechProcessor:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._config = WhisperConfig.read(model.checkpoint)
        self._vocabulary = Vocabulary(model.checkpoint)
        self._limits = limits.model_copy(update={"max_audio_seconds": limits.max_transcription_seconds})

    def params(self, options: TranscribeOptions) -> DecodingParams:
        vocabulary = self._vocabulary
        if options.translate and not vocabulary.is_multilingual:
            raise unsupported("model", "it knows only English, and so cannot translate")
        language = self._language(options.language) if options.language else vocabulary.default_language
        prompt = (options.prompt or "").strip()
        # Whisper was trained with at most half of its context as a prompt. Like OpenAI, we keep a longer one's end.
        max_prompt_tokens = self._config.max_tokens // 2 - 1
        prompt_tokens = vocabulary.encode(f" {prompt}")[-max_prompt_tokens:] if prompt else []
        return DecodingParams(language, prompt_tokens, options.temperature, options.word_timestamps, options.translate)

    def open(self, file: np.ndarray) -> Recording:
        """Reads only the header."""
        return Recording(file, "audio", self._limits)

    def read(self, file: np.ndarray) -> tuple[AudioInfo, np.ndarray]:
        """The spectrogram is [frames, mel bins], and has at least a window's frames."""
        recording = self.open(file)
        # Listing the packets refuses a file that is cut off or too long, at a small part of what decoding costs.
        samples = read_audio(recording, SAMPLE_RATE, recording.start_seconds) if recording.packets else None
        if samples is None:
            raise recording.refusal("the file has no sound that can be decoded.")
        frames = samples[: len(samples) // HOP_SAMPLES * HOP_SAMPLES].reshape(-1, HOP_SAMPLES)
        audible = (frames.max(1) > _SILENCE) | (frames.min(1) < -_SILENCE)
        info = AudioInfo(round(len(samples) / SAMPLE_RATE, 3), audible, self._config.window_frames)
        return info, log_mel(samples, self._config)

    def _language(self, name: str) -> Language:
        if language := self._vocabulary.find_language(name):
            return language
        codes = ", ".join(sorted(self._vocabulary.languages))
        raise invalid("language", f"the model does not know {name[:40]!r}. It knows {codes}")
