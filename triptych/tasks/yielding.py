"""A model's stages for work that must give way to live requests."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from triptych.tasks.stages import Stages
from triptych.types import Blob, Document, Medium, Options, PageOptions, Prompt, Reading, TextChunk


class Yielding:
    """Only `encoding` media are before a live one in the first stages. The decoder itself puts live requests first.

    `decoding` keeps places free there, so that it seldom has to pre-empt.
    """

    def __init__(self, stages: Stages, encoding: int, decoding: int) -> None:
        self._stages, self._encoding, self._decoding = stages, asyncio.Semaphore(encoding), asyncio.Semaphore(decoding)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stages, name)

    async def describe(self, blob: Blob) -> tuple[Medium, object | None]:
        """It encodes at once, so that no pixels wait in the cache."""
        async with self._encoding:
            medium, embeddings = await self._stages.describe(blob)
            return medium, await self._stages.embed(blob) if embeddings is None and medium.tokens else embeddings

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        async with self._encoding:
            return await self._stages.open(data, password, to_parse)

    async def generate(
        self, prompt: Prompt, embeddings: list[object], options: Options
    ) -> AsyncGenerator[TextChunk, None]:
        options = replace(options, background=True)
        async with self._decoding, aclosing(self._stages.generate(prompt, embeddings, options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def read(self, medium: Medium, embeddings: object, options: PageOptions) -> Reading:
        async with self._decoding:
            return await self._stages.read(medium, embeddings, replace(options, background=True))
