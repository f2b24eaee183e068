"""An image model's stages, reached through Serve handles."""

from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments import wire
from deployments.topology import MEDIA, Topology
from triptych.imagegen import flow
from triptych.imagegen.types import GeneratedImage, ImageParams, Latents
from triptych.types import ImageUrl, Message


class RemoteDrawer:
    """References go in lists, so that they are not resolved on the way."""

    def __init__(self, name: str, topology: Topology, handles: dict[str, DeploymentHandle]) -> None:
        nodes = [node for node in topology.nodes if node.model == name]
        self._model, self._media, self._together = name, handles[MEDIA], len(nodes) == 1
        self._hosts: dict[str, DeploymentHandle] = {stage: handles[n.name] for n in nodes for stage in n.stages}
        self.first = "decoder" if "decoder" in self._hosts else "encoder"

    async def fit(self, params: ImageParams, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[ImageParams, Any]:
        return await wire.keep(self._media, "plan", self._model, "fit", params, images, mask)

    async def script(self, params: ImageParams, messages: list[Message]) -> tuple[ImageParams, Any]:
        return await wire.keep(self._media, "plan", self._model, "script", params, messages)

    def draw(self, params: ImageParams, given: Any, embeddings: list[Any]) -> AsyncGenerator[GeneratedImage, None]:
        if self._together:
            return wire.stream(self._hosts["diffusion"], "draw", params, [given, *embeddings])
        return flow.draw(self, params, given, embeddings)

    async def condition(self, params: ImageParams, given: Any, embeddings: list[Any]) -> tuple[ImageParams, Any]:
        return await wire.keep(self._hosts[self.first], "condition", self.first, params, [given, *embeddings])

    async def encode_sources(self, given: Any) -> Any:
        return (await wire.keep(self._hosts["vae"], "encode_sources", [given]))[1]

    def denoise(self, params: ImageParams, seed: int, conditions: Any, start: Any) -> AsyncGenerator[Latents, None]:
        return wire.stream(self._hosts["diffusion"], "denoise", params, seed, [conditions, start])

    async def decode(self, params: ImageParams, latents: Latents) -> bytes | None:
        return await wire.call(self._hosts["vae"], "decode", params, [latents.data])
