"""The VAE stage: latents to a file, and an edit's picture to latents."""

import asyncio
from typing import Any, Protocol

from PIL.Image import Image
from torch import Tensor

from triptych.devices.device import Device
from triptych.devices.transfer import to_tensor
from triptych.drawing.files import save
from triptych.drawing.types import Order, Sources, Tensors
from triptych.stages.worker import Worker
from triptych.types import Embeddings


class Codec(Protocol):
    """One whose model edits from latents also has `encode`, from `Sources` to `Tensors`."""

    def decode(self, latents: Tensor) -> Image | None:
        """From [1, channels, height, width]. None if the safety checker rejects it."""


class Vae:
    def __init__(self, codec: Codec, device: Device) -> None:
        self._codec: Any = codec
        self._device, self._worker = device, Worker("vae", device)

    async def encode(self, sources: Sources) -> Tensors:
        size = sum(picture.size for picture in sources.pictures)
        return await self._worker.run_checked("encode", size, self._codec.encode, sources)

    async def decode(self, order: Order, latents: Embeddings) -> bytes | None:
        def decode() -> Image | None:
            return self._codec.decode(to_tensor(latents).to(self._device.torch, self._device.dtype))

        image = await self._worker.run_checked("decode", latents.data.size, decode)
        return None if image is None else await asyncio.to_thread(save, image, order)

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        return self._worker.stats()
