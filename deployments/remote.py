"""One model's stages, reached through Serve handles."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

import numpy as np
import ray
from ray.serve.handle import DeploymentHandle

from deployments import wire
from triptych.documents.page import Page
from triptych.types import (
    Blob,
    Document,
    Medium,
    Message,
    Options,
    PageFacts,
    PageOf,
    PageOptions,
    Prompt,
    Reading,
    TextChunk,
)


@dataclass(frozen=True)
class RemoteStages:
    model: str
    media: DeploymentHandle
    cache: DeploymentHandle
    decoder: DeploymentHandle

    async def check_context(self, blobs: list[Blob]) -> int:
        return await wire.call(self.media, "check_context", self.model, blobs)

    async def describe(self, blob: Blob) -> tuple[Medium, object | None]:
        return await wire.call(self.cache, "describe", self.model, blob)

    async def embed(self, blob: Blob) -> object:
        (reference,) = await wire.call(self.cache, "embed", self.model, blob)
        return reference

    async def forget(self, key: str) -> None:
        await wire.call(self.cache, "forget", key)

    async def share(self, value: object) -> object:
        return await asyncio.to_thread(ray.put, value)

    async def check_layout(self, medium: Medium, width: int) -> None:
        await wire.call(self.media, "check_layout", self.model, medium, width)

    async def prompt(self, messages: list[Message], options: Options) -> Prompt:
        prompt = await wire.call(self.media, "prompt", self.model, messages, options)
        return replace(prompt, topic=_topic(messages, options.adapter))

    def generate(self, prompt: Prompt, embeddings: list[object], options: Options) -> AsyncGenerator[TextChunk, None]:
        return wire.stream(self.decoder.options(session_id=prompt.topic), "generate", prompt, embeddings, options)

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        def share() -> Document:
            # As an array, so that each page's call reads it from shared memory without a copy.
            return Document(
                hashlib.sha256(data).hexdigest(), len(data), ray.put(np.frombuffer(data, np.uint8)), password
            )

        document = await asyncio.to_thread(share)
        return document, await wire.call(self.media, "count_pages", self.model, document, to_parse)

    async def read(self, medium: Medium, embeddings: object, options: PageOptions) -> Reading:
        return await wire.call(self.decoder, "read", medium, [embeddings], options)

    async def lay_out(self, page: PageOf, facts: PageFacts, reading: Reading, options: PageOptions) -> Page:
        return await wire.call(self.media, "lay_out", self.model, page, facts, reading, options)


def _topic(messages: list[Message], adapter: str | None) -> str:
    """A conversation's beginning, which its later turns share: up to its first medium, or its first user's message."""
    digest = hashlib.sha256(repr(adapter).encode())
    for message in messages:
        for part in message.parts:
            digest.update(repr(part.key if isinstance(part, Medium) else part).encode())
            if isinstance(part, Medium):
                return digest.hexdigest()
        if message.role == "user":
            break
    return digest.hexdigest()
