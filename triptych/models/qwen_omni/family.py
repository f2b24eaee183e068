"""Qwen2.5-Omni's thinker: Qwen2.5-VL with ears. The parts that speak are not loaded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder, Qwen2_5OmniVisionEncoder

from triptych.media.audio import read_audio
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.library import LibraryFamily, PatchTower
from triptych.models.vision import Prepared
from triptych.text.mrope import MRopeRule, interleaving
from triptych.types import ClipInfo, ClipOptions, Detail, MediaInfo

# The encoder attends within windows of two seconds. A piece has this many.
_WINDOWS = 15
_LEAST_FRAMES = 3


def sound_tokens(frames: int) -> int:
    return ((frames - 1) // 2 - 1) // 2 + 1


class HearingTower(PatchTower):
    """A piece of sound is a float32 spectrogram, [bands, frames]."""

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(Qwen2_5OmniVisionEncoder(config.vision_config), processor, processor.temporal_patch_size)
        self.audio_tower = Qwen2_5OmniAudioEncoder(config.audio_config)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        sounds, pictures = [p for p in pieces if p.dim() == 2], [p for p in pieces if p.dim() > 2]
        heard, seen = iter(self._hear(sounds) if sounds else ()), iter(super().forward(pictures) if pictures else ())
        return [next(heard if piece.dim() == 2 else seen) for piece in pieces]

    def _hear(self, sounds: list[Tensor]) -> tuple[Tensor, ...]:
        frames = torch.tensor([sound.shape[1] for sound in sounds], device=sounds[0].device)
        rows = self.audio_tower(torch.cat(sounds, dim=1), frames, (frames - 1) // 2 + 1).last_hidden_state
        return tuple(rows.split([sound_tokens(sound.shape[1]) for sound in sounds]))


class Omni(LibraryFamily):
    traits = Traits(qkv_bias=True, layout="bands")
    on_vllm = "qwen2", "Qwen2ForCausalLM"

    def read_config(self) -> PreTrainedConfig:
        config = super().read_config()
        thinker = getattr(config, "thinker_config", config)
        thinker.tie_word_embeddings = getattr(thinker, "tie_word_embeddings", False)
        return thinker

    @property
    def rule(self) -> MRopeRule:
        return MRopeRule(per_second=self.config.position_id_per_seconds, chunk_seconds=self.config.seconds_per_chunk)

    @property
    def pad_ids(self) -> list[int]:
        return [*super().pad_ids, self.config.audio_token_id]

    @property
    def video_bounds(self) -> tuple[int, int]:
        """The processor puts these in place of the checkpoint's."""
        return 128 * self.token_side**2, 768 * self.token_side**2

    def prepare_audio(self, key: str, recording: Recording) -> Prepared:
        pieces, tokens = self._listen(recording, None)
        return MediaInfo(key, (), tokens, clip=ClipInfo(sound_tokens=tokens)), pieces

    def prepare_video(
        self, key: str, video: Video, options: ClipOptions, detail: Detail, sound_tokens: int = 0
    ) -> Prepared:
        sounds, tokens = ([], 0) if options.use_audio is False else self._listen(video.recording, video.start)
        media_info, pictures = super().prepare_video(key, video, options, detail, tokens)
        return media_info, pictures + sounds

    def clip_placeholder(self, clip: ClipInfo) -> str:
        frame, sound = self.spell(self.config.video_token_id), self.spell(self.config.audio_token_id)
        if not (clip.steps and clip.sound_tokens):
            return super().clip_placeholder(clip) + sound * clip.sound_tokens
        order = interleaving(clip, self.rule)
        pads = "".join(sound if heard else frame for heard in (order >= len(order) - clip.sound_tokens).tolist())
        return self.spell(self.config.audio_start_token_id) + pads + self.spell(self.config.audio_end_token_id)

    def build_encoder(self) -> nn.Module:
        return HearingTower(self.config, self.processor.image_processor)

    def is_unused(self, name: str) -> bool:
        return name.startswith(("talker.", "token2wav.")) or super().is_unused(name)

    def _listen(self, recording: Recording, start: float | None) -> tuple[list[np.ndarray], int]:
        """The sound's pieces, and their tokens."""
        extractor = self.processor.feature_extractor
        if (samples := read_audio(recording, extractor.sampling_rate, start)) is None:
            return [], 0
        frames = max(-(-len(samples) // extractor.hop_length), _LEAST_FRAMES)
        # The processor pads all sound to five minutes. Silence beyond the last frame's window changes nothing.
        padded = np.pad(samples, (0, frames * extractor.hop_length + 2 * extractor.n_fft - len(samples)))
        features = extractor(padded, sampling_rate=extractor.sampling_rate, padding=False, truncation=False)
        spectrogram, size = features["input_features"][0][:, :frames], _WINDOWS * 2 * self.config.audio_config.n_window
        starts = range(0, frames - _LEAST_FRAMES + 1, size)
        return [np.ascontiguousarray(spectrogram[:, at : at + size]) for at in starts], sound_tokens(frames)
