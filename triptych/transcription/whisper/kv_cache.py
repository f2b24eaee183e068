"""The decoder's keys and values, with a slot for each running window."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from triptych.runtime.devices.device import Device
from triptych.transcription.whisper.config import WhisperConfig


@dataclass(frozen=True)
class KVCache:
    """Both parts are [layers, 2, slots, heads, positions, head width]. Most of it is the audio's, of a fixed length."""

    text: Tensor
    audio: Tensor

    @classmethod
    def allocate(cls, config: WhisperConfig, slots: int, device: Device) -> Self:
        def part(positions: int) -> Tensor:
            heads = config.decoder.heads
            shape = (config.decoder.layers, 2, slots, heads, positions, config.width // heads)
            return torch.empty(shape, dtype=device.dtype, device=device.torch)

        return cls(part(config.max_tokens), part(config.window_embeddings))

    @staticmethod
    def slot_bytes(config: WhisperConfig, dtype: torch.dtype) -> int:
        positions = config.max_tokens + config.window_embeddings
        return config.decoder.layers * 2 * positions * config.width * dtype.itemsize

    def slots(self, start: int, stop: int) -> "KVCache":
        """A view."""
        return KVCache(self.text[:, :, start:stop], self.audio[:, :, start:stop])

    def move(self, source: int, target: int) -> None:
        self.text[:, :, target] = self.text[:, :, source]
        self.audio[:, :, target] = self.audio[:, :, source]

    def write_audio(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.audio[layer, 0] = keys
        self.audio[layer, 1] = values

    def write_text(self, layer: int, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        """`positions` is [slots, tokens]."""
        index = positions[:, None, :, None].expand_as(keys)
        self.text[layer, 0].scatter_(2, index, keys)
        self.text[layer, 1].scatter_(2, index, values)
