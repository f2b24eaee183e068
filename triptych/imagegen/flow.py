"""From an order to its pictures, written once for stages in one process and stages in several."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

from triptych.imagegen.files import blocked
from triptych.imagegen.types import GeneratedImage, ImageParams, Latents
from triptych.timing import Timing


class DrawingStages(Protocol):
    """`given` is what the media stage has made of the request. Like all tensors here, it is only passed on."""

    first: str
    """The stage that conditions the image: the encoder, or the decoder."""

    async def condition(self, params: ImageParams, given: Any, embeddings: list[Any]) -> tuple[ImageParams, Any]: ...

    async def encode_sources(self, given: Any) -> Any: ...

    def denoise(self, params: ImageParams, seed: int, conditions: Any, start: Any) -> AsyncGenerator[Latents, None]: ...

    async def decode(self, params: ImageParams, latents: Latents) -> bytes | None:
        """None if the safety checker rejects it."""


async def draw(
    stages: DrawingStages, params: ImageParams, given: Any, embeddings: list[Any]
) -> AsyncGenerator[GeneratedImage, None]:
    """Previews and pictures, as they become ready. Closing the generator stops the work."""
    timing, start = Timing(), None
    ready: asyncio.Queue[GeneratedImage | Exception] = asyncio.Queue()
    with timing.stage(stages.first):
        params, conditions = await stages.condition(params, given, embeddings)
    if params.task != "generate":
        with timing.stage("vae"):
            start = await stages.encode_sources(given)
    delivered = replace(params, size=params.output_size or params.size)

    async def deliver(index: int, latents: Latents) -> None:
        with timing.stage("vae"):
            file = await stages.decode(params, latents)
        if file is not None:
            ready.put_nowait(GeneratedImage(index, file, delivered, latents.preview, dict(timing.seconds)))
        elif latents.preview is None:
            raise blocked()

    async def draw_one(index: int) -> None:
        try:
            with timing.stage("diffusion"):
                async with aclosing(stages.denoise(params, params.seed + index, conditions, start)) as results:
                    async for latents in results:
                        if latents.preview is not None:
                            await deliver(index, latents)
            await deliver(index, latents)
        except Exception as error:
            ready.put_nowait(error)

    tasks, left = [asyncio.create_task(draw_one(index)) for index in range(params.n)], params.n
    try:
        while left:
            if isinstance(item := await ready.get(), Exception):
                raise item
            left -= item.preview is None
            yield item
    finally:
        for task in tasks:
            task.cancel()
