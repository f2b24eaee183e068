"""The encoder stage. It batches windows across requests."""

import numpy as np
import torch

from triptych.errors import Unavailable
from triptych.graph.batcher import Batcher
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings
from triptych.runtime.health import Failure, Health
from triptych.transcription.whisper.config import WhisperConfig
from triptych.transcription.whisper.network import WhisperEncoder, load_network
from triptych.types import Embeddings

_GPU_BATCH_SIZE = 16
# A larger batch would stall the stages that share a CPU's cores for longer.
_CPU_BATCH_SIZE = 4


class SpeechEncoder:
    def __init__(self, model: Model, device: Device) -> None:
        self._config = WhisperConfig.read(model.checkpoint)
        self._device = device
        self._network = load_network(lambda: WhisperEncoder(self._config), "encoder", model, device)
        self._health = Health("encoder")
        batch_size = _GPU_BATCH_SIZE if device.is_gpu else _CPU_BATCH_SIZE
        self._batcher = Batcher(self._encode_batch, batch_size, lock=device.compute_lock)

    async def encode(self, spectrogram: np.ndarray, seek: int, background: bool = False) -> Embeddings:
        """Encodes the window from frame `seek`. Cancelling drops it, unless its batch has begun."""
        return await self._batcher.submit(spectrogram[seek : seek + self._config.window_frames], background)

    def check_health(self) -> None:
        self._health.check()

    def stats(self) -> dict[str, int]:
        return self._batcher.stats()

    def _encode_batch(self, windows: list[np.ndarray]) -> list[Embeddings]:
        self._health.check()
        try:
            return self._forward(windows)
        except Exception as error:
            failure = Failure.logged(error, f"The encoder failed on a batch of {len(windows)}")
        failure.free_memory()
        self._health.probe(lambda: self._forward([np.zeros((1, self._config.mel_bins))]))
        raise Unavailable(f"The encoder stage failed: {failure.cause}", "encoder_failed")

    def _forward(self, windows: list[np.ndarray]) -> list[Embeddings]:
        batch = np.zeros((len(windows), self._config.window_frames, self._config.mel_bins), np.float32)
        for padded, window in zip(batch, windows, strict=True):
            padded[: len(window)] = window
        with torch.inference_mode():
            outputs = self._network(torch.from_numpy(batch).to(self._device.torch, self._device.dtype))
            return [to_embeddings(output) for output in outputs]
