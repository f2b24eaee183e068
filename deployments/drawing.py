"""An image model's stages, reached through Serve handles."""

from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import wire
from deployments.topology import MEDIA, Topology
from triptych.drawing import flow
from triptych.drawing.types import Latents, Order, Picture
from triptych.types import ImageUrl, Message


class RemoteDrawer:
    """References go in lists, so that they are not resolved on the way."""

    def __init__(self, name: str, topology: Topology, handles: dict[str, DeploymentHandle]) -> None:
        nodes = [node for node in topology.nodes if node.model == name]
        self._model, self._media, self._together = name, handles[MEDIA], len(nodes) == 1
        self._hosts: dict[str, DeploymentHandle] = {stage: handles[n.name] for n in nodes for stage in n.stages}
        self.first = "decoder" if "decoder" in self._hosts else "encoder"

    async def fit(self, order: Order, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[Order, Any]:
        return await wire.keep(self._media, "plan", self._model, "fit", order, images, mask)

    async def script(self, order: Order, messages: list[Message]) -> tuple[Order, Any]:
        return await wire.keep(self._media, "plan", self._model, "script", order, messages)

    def draw(self, order: Order, given: Any, embeddings: list[Any]) -> AsyncGenerator[Picture, None]:
        if self._together:
            return wire.stream(self._hosts["diffusion"], "draw", order, [given, *embeddings])
        return flow.draw(self, order, given, embeddings)

    async def condition(self, order: Order, given: Any, embeddings: list[Any]) -> tuple[Order, Any]:
        return await wire.keep(self._hosts[self.first], "condition", self.first, order, [given, *embeddings])

    async def encode_sources(self, given: Any) -> Any:
        return (await wire.keep(self._hosts["vae"], "encode_sources", [given]))[1]

    def denoise(self, order: Order, seed: int, conditions: Any, start: Any) -> AsyncGenerator[Latents, None]:
        return wire.stream(self._hosts["diffusion"], "denoise", order, seed, [conditions, start])

    async def decode(self, order: Order, latents: Latents) -> bytes | None:
        return await wire.call(self._hosts["vae"], "decode", order, [latents.data])
