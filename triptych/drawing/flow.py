"""From an order to its pictures, written once for stages in one process and stages in several."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

from triptych.drawing.files import blocked
from triptych.drawing.types import Latents, Order, Picture
from triptych.timing import Timing


class DrawingStages(Protocol):
    """`given` is what the media stage has made of the request. Like all tensors here, it is only passed on."""

    first: str
    """The stage that conditions the image: the encoder, or the decoder."""

    async def condition(self, order: Order, given: Any, embeddings: list[Any]) -> tuple[Order, Any]: ...

    async def encode_sources(self, given: Any) -> Any: ...

    def denoise(self, order: Order, seed: int, conditions: Any, start: Any) -> AsyncGenerator[Latents, None]: ...

    async def decode(self, order: Order, latents: Latents) -> bytes | None:
        """None if the safety checker rejects it."""


async def draw(stages: DrawingStages, order: Order, given: Any, embeddings: list[Any]) -> AsyncGenerator[Picture, None]:
    """Previews and pictures, as they become ready. Closing the generator stops the work."""
    timing, start = Timing(), None
    ready: asyncio.Queue[Picture | Exception] = asyncio.Queue()
    with timing.stage(stages.first):
        order, conditions = await stages.condition(order, given, embeddings)
    if order.task != "generate":
        with timing.stage("vae"):
            start = await stages.encode_sources(given)
    delivered = replace(order, size=order.output_size or order.size)

    async def deliver(index: int, latents: Latents) -> None:
        with timing.stage("vae"):
            file = await stages.decode(order, latents)
        if file is not None:
            ready.put_nowait(Picture(index, file, delivered, latents.preview, dict(timing.seconds)))
        elif latents.preview is None:
            raise blocked()

    async def draw_one(index: int) -> None:
        try:
            with timing.stage("diffusion"):
                async with aclosing(stages.denoise(order, order.seed + index, conditions, start)) as results:
                    async for latents in results:
                        if latents.preview is not None:
                            await deliver(index, latents)
            await deliver(index, latents)
        except Exception as error:
            ready.put_nowait(error)

    tasks, left = [asyncio.create_task(draw_one(index)) for index in range(order.n)], order.n
    try:
        while left:
            if isinstance(item := await ready.get(), Exception):
                raise item
            left -= item.preview is None
            yield item
    finally:
        for task in tasks:
            task.cancel()
