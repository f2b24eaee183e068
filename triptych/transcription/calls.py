"""The calls that a transcription makes to its stages."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from triptych.graph.calls import Call, Ref, StoredCall
from triptych.graph.media_stage import MEDIA, MediaStage
from triptych.transcription.types import AudioInfo, DecodingParams, TranscribeOptions, Window, WindowOutput
from triptych.types import Embeddings

if TYPE_CHECKING:
    from triptych.transcription.decoder import SpeechDecoder
    from triptych.transcription.encoder import SpeechEncoder
    from triptych.transcription.processor import SpeechProcessor

SpeechMedia: TypeAlias = "MediaStage[SpeechProcessor]"


@dataclass(frozen=True)
class ReadAudio(StoredCall[SpeechMedia, tuple[DecodingParams, AudioInfo], np.ndarray]):
    """Checks the options, and decodes a file to its spectrogram."""

    stage = MEDIA
    file: Ref[np.ndarray]
    options: TranscribeOptions

    async def run(self, media: SpeechMedia) -> tuple[tuple[DecodingParams, AudioInfo], np.ndarray]:
        file = await self.file.get()
        # Bad options and bad headers are refused at once, and do not wait behind files that are being decoded.
        params = await media.threads.run(lambda: media.processor.params(self.options))
        await media.threads.run(lambda: media.processor.open(file))
        info, spectrogram = await media.threads.decode(lambda: media.processor.read(file), "clips")
        return (params, info), spectrogram


@dataclass(frozen=True)
class EncodeWindow(StoredCall["SpeechEncoder", None, Embeddings]):
    stage = "encoder"
    precedes_first_token = True
    gives_way = True
    spectrogram: Ref[np.ndarray]
    window: Window
    background: bool = False

    def in_background(self) -> Self:
        return replace(self, background=True)

    async def run(self, encoder: "SpeechEncoder") -> tuple[None, Embeddings]:
        return None, await encoder.encode(await self.spectrogram.get(), self.window.seek, self.background)


@dataclass(frozen=True)
class DecodeWindow(Call["SpeechDecoder", WindowOutput]):
    stage = "decoder"
    gives_way = True
    embeddings: Ref[Embeddings]
    window: Window
    params: DecodingParams

    async def run(self, decoder: "SpeechDecoder") -> WindowOutput:
        return await decoder.decode(await self.embeddings.get(), self.window, self.params)
