"""One model's stages, reached through Serve handles."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

import numpy as np
import ray
from ray.serve.handle import DeploymentHandle

from deployments import wire
from triptych.text.page import Page
from triptych.types import (
    ChatOptions,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageInfo,
    PageOptions,
    PageRef,
    ParserOutput,
    Prompt,
    TextChunk,
)


@dataclass(frozen=True)
class RemoteStages:
    model: str
    media: DeploymentHandle
    cache: DeploymentHandle
    decoder: DeploymentHandle

    async def check_context(self, sources: list[MediaSource]) -> int:
        return await wire.call(self.media, "check_context", self.model, sources)

    async def describe(self, source: MediaSource) -> tuple[MediaInfo, object | None]:
        return await wire.call(self.cache, "describe", self.model, source)

    async def embed(self, source: MediaSource) -> object:
        (reference,) = await wire.call(self.cache, "embed", self.model, source)
        return reference

    async def forget(self, key: str) -> None:
        await wire.call(self.cache, "forget", key)

    async def share(self, value: object) -> object:
        return await asyncio.to_thread(ray.put, value)

    async def check_layout(self, media_info: MediaInfo, width: int) -> None:
        await wire.call(self.media, "check_layout", self.model, media_info, width)

    async def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        prompt = await wire.call(self.media, "prompt", self.model, messages, options)
        return replace(prompt, affinity_key=_affinity_key(messages, options.adapter))

    def generate(
        self, prompt: Prompt, embeddings: list[object], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        return wire.stream(
            self.decoder.options(session_id=prompt.affinity_key), "generate", prompt, embeddings, options
        )

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        def share() -> Document:
            # As an array, so that each page's call reads it from shared memory without a copy.
            return Document(
                hashlib.sha256(data).hexdigest(), len(data), ray.put(np.frombuffer(data, np.uint8)), password
            )

        document = await asyncio.to_thread(share)
        return document, await wire.call(self.media, "count_pages", self.model, document, to_parse)

    async def read(self, media_info: MediaInfo, embeddings: object, options: PageOptions) -> ParserOutput:
        return await wire.call(self.decoder, "read", media_info, [embeddings], options)

    async def lay_out(self, page: PageRef, page_info: PageInfo, output: ParserOutput, options: PageOptions) -> Page:
        return await wire.call(self.media, "lay_out", self.model, page, page_info, output, options)


def _affinity_key(messages: list[Message], adapter: str | None) -> str:
    """A conversation's beginning, which its later turns share: up to its first medium, or its first user's message."""
    digest = hashlib.sha256(repr(adapter).encode())
    for message in messages:
        for part in message.parts:
            digest.update(repr(part.key if isinstance(part, MediaInfo) else part).encode())
            if isinstance(part, MediaInfo):
                return digest.hexdigest()
        if message.role == "user":
            break
    return digest.hexdigest()
