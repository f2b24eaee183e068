"""An image model's stages, reached through Serve handles."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import wire
from deployments.topology import MEDIA, Topology
from triptych.drawing import flow
from triptych.drawing.types import Latents, Order, Picture
from triptych.errors import Unavailable
from triptych.types import ImageUrl, Message


class RemoteDrawer:
    """References go in lists, so that they are not resolved on the way."""

    def __init__(self, name: str, topology: Topology, handles: dict[str, DeploymentHandle]) -> None:
        nodes = [node for node in topology.nodes if node.model == name]
        self._model, self._media, self._together = name, handles[MEDIA], len(nodes) == 1
        self._hosts: dict[str, DeploymentHandle] = {stage: handles[n.name] for n in nodes for stage in n.stages}
        self.first = "decoder" if "decoder" in self._hosts else "encoder"
        needed = (self.first, "diffusion", "vae")
        self._sleepers = [handles[n.name] for n in nodes if not n.min_replicas and n.stages[-1] in needed]

    async def fit(self, order: Order, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[Order, Any]:
        return await wire.keep(self._media, "plan", self._model, "fit", order, images, mask)

    async def script(self, order: Order, messages: list[Message]) -> tuple[Order, Any]:
        return await wire.keep(self._media, "plan", self._model, "script", order, messages)

    async def draw(self, order: Order, given: Any, embeddings: list[Any]) -> AsyncGenerator[Picture, None]:
        if self._together:
            source = wire.stream(self._hosts["diffusion"], "draw", order, [given, *embeddings])
        else:
            await self._wake()
            source = flow.draw(self, order, given, embeddings)
        async with aclosing(source) as pictures:
            async for picture in pictures:
                yield picture

    async def condition(self, order: Order, given: Any, embeddings: list[Any]) -> tuple[Order, Any]:
        return await wire.keep(self._hosts[self.first], "condition", self.first, order, [given, *embeddings])

    async def encode_sources(self, given: Any) -> Any:
        return (await wire.keep(self._hosts["vae"], "encode_sources", [given]))[1]

    def denoise(self, order: Order, seed: int, conditions: Any, start: Any) -> AsyncGenerator[Latents, None]:
        return wire.stream(self._hosts["diffusion"], "denoise", order, seed, [conditions, start])

    async def decode(self, order: Order, latents: Latents) -> bytes | None:
        return await wire.call(self._hosts["vae"], "decode", order, [latents.data])

    async def _wake(self) -> None:
        """All at once. Otherwise each would start to load only when the one before had done its work."""
        for report in await asyncio.gather(*(wire.call(handle, "report") for handle in self._sleepers)):
            if failure := report.failures.get(self._model):
                raise Unavailable(failure, "model_load_failed")
