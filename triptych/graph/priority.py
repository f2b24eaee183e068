"""A model's stages for live requests, and for work that must give way to them."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any

from triptych.graph.stages import Stages
from triptych.types import (
    ChatOptions,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageOptions,
    ParserOutput,
    Prompt,
    TextChunk,
)

# A call that takes longer, such as for a long video, holds up other work no more.
_LONGEST_CALL_SECONDS = 1.0
_BETWEEN_CALLS_SECONDS = 0.005


class Leading:
    """For live requests. `clear` is set while fewer than `replicas` of their calls are on the way to a first token.

    Neither an encoder's batch nor a decoder's step can be interrupted. But a request is seen here before it reaches
    them, so what is running there has time to end.
    """

    def __init__(self, stages: Stages, replicas: int) -> None:
        self._stages, self._replicas, self._calls = stages, replicas, set[object]()
        self.clear = asyncio.Event()
        self.clear.set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stages, name)

    async def describe(self, source: MediaSource) -> tuple[MediaInfo, object | None]:
        with self._on_the_way():
            return await self._stages.describe(source)

    async def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        with self._on_the_way():
            return await self._stages.prompt(messages, options)

    async def embed(self, source: MediaSource) -> object:
        with self._on_the_way():
            return await self._stages.embed(source)

    async def generate(
        self, prompt: Prompt, embeddings: list[object], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        async with aclosing(self._stages.generate(prompt, embeddings, options)) as chunks:
            with self._on_the_way():
                chunk = await anext(chunks, None)
            while chunk:
                yield chunk
                chunk = await anext(chunks, None)

    @contextmanager
    def _on_the_way(self) -> Iterator[None]:
        self._calls.add(call := object())
        if len(self._calls) >= self._replicas:
            self.clear.clear()
        later = asyncio.get_running_loop().call_later
        overdue = later(_LONGEST_CALL_SECONDS, self._forget, call)
        try:
            yield
        finally:
            overdue.cancel()
            later(_BETWEEN_CALLS_SECONDS, self._forget, call)

    def _forget(self, call: object) -> None:
        self._calls.discard(call)
        if len(self._calls) < self._replicas:
            self.clear.set()


class Yielding:
    """It gives the encoder and the decoder new work only while the way is `clear`.

    Only `encoding` media are before a live one in the first stages. The decoder itself puts live requests first.
    `decoding` keeps places free there, so that it seldom has to pre-empt.
    """

    def __init__(self, stages: Stages, clear: asyncio.Event, encoding: int, decoding: int) -> None:
        self._stages, self._clear = stages, clear
        self._encoding, self._decoding = asyncio.Semaphore(encoding), asyncio.Semaphore(decoding)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stages, name)

    async def describe(self, source: MediaSource) -> tuple[MediaInfo, object | None]:
        """It also encodes, so that few pixels wait in the cache."""
        async with self._encoding:
            media_info, embeddings = await self._stages.describe(source)
            if embeddings is None and media_info.tokens:
                await self._clear.wait()
                embeddings = await self._stages.embed(source)
            return media_info, embeddings

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        async with self._encoding:
            return await self._stages.open(data, password, to_parse)

    async def generate(
        self, prompt: Prompt, embeddings: list[object], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        options = replace(options, background=True)
        async with self._decoding:
            await self._clear.wait()
            async with aclosing(self._stages.generate(prompt, embeddings, options)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def read(self, media_info: MediaInfo, embeddings: object, options: PageOptions) -> ParserOutput:
        async with self._decoding:
            await self._clear.wait()
            return await self._stages.read(media_info, embeddings, replace(options, background=True))
