"""All of an image model's stages in one process."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from triptych.imagegen import flow
from triptych.imagegen.types import GeneratedImage, ImageParams, Latents


class Studio:
    """Only `room` live orders, and as many others, are under way, because each may hold a KV cache on the device."""

    def __init__(self, stages: dict[Any, Any], room: int) -> None:
        self.first = "decoder" if "decoder" in stages else "encoder"
        self._vae, self.denoise = stages["vae"], stages["diffusion"].denoise
        self.condition, self.encode_sources = stages[self.first].condition, self._vae.encode
        self._room = {background: asyncio.Semaphore(room) for background in (False, True)}

    async def decode(self, params: ImageParams, latents: Latents) -> bytes | None:
        return await self._vae.decode(params, latents.data)

    async def draw(
        self, params: ImageParams, given: Any, embeddings: list[Any]
    ) -> AsyncGenerator[GeneratedImage, None]:
        async with self._room[params.background], aclosing(flow.draw(self, params, given, embeddings)) as pictures:
            async for picture in pictures:
                yield picture
