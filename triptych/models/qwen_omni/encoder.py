"""Qwen2.5-Omni's vision and audio encoders, as one module."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder, Qwen2_5OmniVisionEncoder

from triptych.models.loader import EncoderLoader
from triptych.models.mrope.encoder import PatchEncoder
from triptych.models.qwen_omni.processor import OmniProcessor, audio_tokens


class OmniEncoder(PatchEncoder):
    """A piece of audio is a float32 spectrogram, [mel bins, frames]. Pieces of pixels have more dimensions."""

    def __init__(self, config: Any, image_processor: Any) -> None:
        super().__init__(Qwen2_5OmniVisionEncoder(config.vision_config), image_processor)
        self.audio_tower = Qwen2_5OmniAudioEncoder(config.audio_config)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        spectrograms = [piece for piece in pieces if piece.dim() == 2]
        patches = [piece for piece in pieces if piece.dim() > 2]
        audio = iter(self._encode_audio(spectrograms) if spectrograms else ())
        vision = iter(super().forward(patches) if patches else ())
        return [next(audio if piece.dim() == 2 else vision) for piece in pieces]

    def _encode_audio(self, spectrograms: list[Tensor]) -> tuple[Tensor, ...]:
        lengths = [spectrogram.shape[1] for spectrogram in spectrograms]
        frames = torch.tensor(lengths, device=spectrograms[0].device)
        output = self.audio_tower(torch.cat(spectrograms, dim=1), frames, (frames - 1) // 2 + 1)
        return tuple(output.last_hidden_state.split([audio_tokens(length) for length in lengths]))


class OmniEncoderLoader(EncoderLoader[OmniProcessor]):
    def build(self) -> OmniEncoder:
        return OmniEncoder(self.processor.config, self.processor.image_processor)
