"""One model's stages, reached through Serve handles."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from ray.serve.handle import DeploymentHandle

from deployments import wire
from triptych.errors import Unavailable
from triptych.types import Blob, Medium, Message, Options, Prompt, TextChunk


@dataclass(frozen=True)
class RemoteStages:
    model: str
    media: DeploymentHandle
    cache: DeploymentHandle
    decoder: DeploymentHandle

    async def describe(self, blob: Blob) -> tuple[Medium, object | None]:
        return await wire.call(self.cache, "describe", self.model, blob)

    async def embed(self, blob: Blob) -> object:
        (reference,) = await wire.call(self.cache, "embed", self.model, blob)
        return reference

    async def prompt(self, messages: list[Message], options: Options) -> Prompt:
        return await wire.call(self.media, "prompt", self.model, messages, options)

    async def generate(
        self, prompt: Prompt, embeddings: list[object], options: Options
    ) -> AsyncGenerator[TextChunk, None]:
        try:
            async with aclosing(wire.stream(self.decoder, "generate", prompt, embeddings, options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Unavailable as error:
            if error.code == wire.MEDIA_LOST:
                await wire.call(self.cache, "forget", [span.key for span in prompt.media])
            raise
