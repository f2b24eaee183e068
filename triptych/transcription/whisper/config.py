"""A Whisper checkpoint's sizes."""

from dataclasses import dataclass
from typing import Any, Self

from triptych.errors import LoadError
from triptych.runtime.checkpoints.config import ConfigDict
from triptych.runtime.checkpoints.source import Checkpoint, read_json

SAMPLE_RATE = 16_000
HOP_SAMPLES = 160
FRAME_SECONDS = HOP_SAMPLES / SAMPLE_RATE
# The encoder gives one embedding for this many frames, and a timestamp token counts in embeddings.
FRAMES_PER_EMBEDDING = 2
TIMESTAMP_SECONDS = FRAMES_PER_EMBEDDING * FRAME_SECONDS

# Every published Whisper has these values, and our networks have no others.
_FIXED = {"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True}


@dataclass(frozen=True)
class StackConfig:
    layers: int
    heads: int
    mlp_width: int


@dataclass(frozen=True)
class WhisperConfig:
    width: int
    mel_bins: int
    vocab_size: int
    window_embeddings: int
    max_tokens: int
    encoder: StackConfig
    decoder: StackConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = ConfigDict(checkpoint.config)
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise LoadError(f"config.json has {key}: {config[key]}, but only Whisper's own {value} is supported")
        encoder, decoder = (
            StackConfig(config[f"{name}_layers"], config[f"{name}_attention_heads"], config[f"{name}_ffn_dim"])
            for name in ("encoder", "decoder")
        )
        return cls(
            width=config["d_model"],
            mel_bins=config["num_mel_bins"],
            vocab_size=config["vocab_size"],
            window_embeddings=config["max_source_positions"],
            max_tokens=config["max_target_positions"],
            encoder=encoder,
            decoder=decoder,
        )

    @property
    def window_frames(self) -> int:
        return FRAMES_PER_EMBEDDING * self.window_embeddings


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older fine-tunes have these keys in config.json."""
    path = checkpoint.folder() / "generation_config.json"
    return read_json(path) if path.exists() else checkpoint.config
