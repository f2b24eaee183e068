"""The transcription task: a recording in, timed text out."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from triptych.errors import invalid
from triptych.graph.calls import Ref
from triptych.graph.kind import TaskContext
from triptych.media.fetch import Fetcher
from triptych.timing import Timing
from triptych.transcription.calls import DecodeWindow, EncodeWindow, ReadAudio
from triptych.transcription.types import AudioInfo, DecodingParams, TranscribeOptions, Transcript, Window, WindowOutput

MAX_PROMPT_CHARACTERS = 32_000


class TranscribeTask:
    """The stages keep nothing between windows, so the death of a replica costs a recording one window."""

    refusal: ClassVar[str] = "does not transcribe"

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self._client = context.client

    async def transcribe(
        self,
        audio: bytes | str,
        *,
        language: str | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
        word_timestamps: bool = False,
        translate: bool = False,
        timing: Timing | None = None,
    ) -> Transcript:
        """`audio` is a sound or video file, or its URL. With `translate`, the text is in English."""
        if not 0 <= temperature <= 1:
            raise invalid("temperature", "it must be from 0 to 1")
        if len(prompt or "") > MAX_PROMPT_CHARACTERS:
            raise invalid("prompt", f"it is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        options = TranscribeOptions(language, prompt, temperature, word_timestamps, translate)
        timing = timing or Timing()
        with self._context.pending.expect(encoder=1, decoder=1):
            with timing.stage("media"):
                (params, info), spectrogram = await self._read(audio, options)
            outputs = await self._decode_windows(spectrogram, info, params, timing)
        spoken = outputs[0].language if outputs else params.language
        return Transcript(
            text="".join(output.text for output in outputs).strip(),
            language=spoken.code if spoken else None,
            language_name=spoken.name if spoken else None,
            duration=info.duration,
            segments=[segment for output in outputs for segment in output.segments],
            words=[word for output in outputs for word in output.words],
        )

    async def _read(
        self, audio: bytes | str, options: TranscribeOptions
    ) -> tuple[tuple[DecodingParams, AudioInfo], Ref[np.ndarray]]:
        data = await Fetcher(self._context.limits).fetch(audio) if isinstance(audio, str) else audio
        async with self._context.input_slot:
            file = await self._client.backend.put(np.frombuffer(data, np.uint8))
            return await self._client.store(ReadAudio(file, options))

    async def _decode_windows(
        self, spectrogram: Ref[np.ndarray], info: AudioInfo, params: DecodingParams, timing: Timing
    ) -> list[WindowOutput]:
        """Returns the windows with speech. Each begins where the last one's final whole segment ended."""
        outputs = []
        seek = 0
        while seek < len(info.audible):
            audible = info.audible[seek : seek + info.window_frames]
            # Whisper makes up words for silence.
            if not audible.any():
                seek += len(audible)
                continue
            window = Window(seek, len(audible), info.duration)
            with timing.stage("encoder"):
                _, embeddings = await self._client.store(EncodeWindow(spectrogram, window))
            with timing.stage("decoder"):
                output = await self._client.call(DecodeWindow(embeddings, window, params))
            seek += output.advance
            if output.segments:
                outputs.append(output)
                params = replace(params, language=output.language)
        return outputs
