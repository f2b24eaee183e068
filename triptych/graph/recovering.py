"""A model's stages, for requests that outlive the replicas that they began on."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from triptych.graph.retry import Attempts
from triptych.graph.stages import Stages
from triptych.imagegen.task import Drawer
from triptych.imagegen.types import GeneratedImage, ImageParams
from triptych.text.page import Page
from triptych.types import (
    ChatOptions,
    Document,
    ImageUrl,
    MediaInfo,
    MediaSource,
    Message,
    PageInfo,
    PageOptions,
    PageRef,
    ParserOutput,
    Prompt,
    TextChunk,
    Usage,
)

T = TypeVar("T")


class CachingStages(Stages, Protocol):
    async def forget(self, key: str) -> None:
        """Drops a medium's embeddings, which are lost."""


@dataclass
class _Made:
    """A stage's result, and how to make it again if it is lost with its node."""

    value: Any
    make: Callable[[], Awaitable[Any]]


class Recovering:
    def __init__(self, stages: CachingStages, attempts: Attempts) -> None:
        self._stages, self._attempts, self.share = stages, attempts, stages.share

    async def check_context(self, sources: list[MediaSource]) -> int:
        return await self._call("media", self._stages.check_context, sources)

    async def describe(self, source: MediaSource) -> tuple[MediaInfo, object | None]:
        media_info, embeddings = await self._call("media", self._stages.describe, source)
        return media_info, None if embeddings is None else self._embedded(source, embeddings)

    async def embed(self, source: MediaSource) -> object:
        return self._embedded(source, await self._call("encoder", self._stages.embed, source))

    async def check_layout(self, media_info: MediaInfo, width: int) -> None:
        await self._call("media", self._stages.check_layout, media_info, width)

    async def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        return await self._call("media", self._stages.prompt, messages, options)

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        return await self._call("media", self._stages.open, data, password, to_parse)

    async def lay_out(self, page: PageRef, page_info: PageInfo, output: ParserOutput, options: PageOptions) -> Page:
        return await self._call("media", self._stages.lay_out, page, page_info, output, options)

    async def read(self, media_info: MediaInfo, embeddings: object, options: PageOptions) -> ParserOutput:
        def read() -> Awaitable[ParserOutput]:
            return self._stages.read(media_info, _value(embeddings), options)

        return await self._attempts.call("decoder", read, partial(_restore, [embeddings]))

    def generate(
        self, prompt: Prompt, embeddings: list[object], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        """Each answer goes on from the last token that has been passed on."""
        if options.seed is None:
            options = replace(options, seed=secrets.randbits(63))
        unfinished: dict[int, list[list[int]]] = {choice: [] for choice in range(options.n)}
        usage: Usage | None = None

        async def rest() -> AsyncGenerator[TextChunk, None]:
            nonlocal usage
            if not unfinished:
                return
            resume_tokens = {choice: list(chunks) for choice, chunks in unfinished.items()}
            source = self._stages.generate(
                prompt, list(map(_value, embeddings)), replace(options, resume_tokens=resume_tokens)
            )
            async with aclosing(source) as chunks:
                async for chunk in chunks:
                    unfinished[chunk.choice].append(chunk.token_ids)
                    if chunk.finish_reason:
                        del unfinished[chunk.choice]
                    count = len(chunk.token_ids) + (usage.completion_tokens if usage else 0)
                    usage = replace(usage or chunk.usage, completion_tokens=count)
                    yield replace(chunk, usage=usage)

        return self._attempts.stream("decoder", rest, partial(_restore, embeddings))

    def _embedded(self, source: MediaSource, embeddings: object) -> _Made:
        async def again() -> object:
            await self._call("encoder", self._stages.forget, source.key)
            return await self._call("encoder", self._stages.embed, source)

        return _Made(embeddings, again)

    async def _call(self, stage: str, method: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return await self._attempts.call(stage, partial(method, *arguments), partial(_restore, []))


class RecoveringDrawer:
    def __init__(self, drawer: Drawer, attempts: Attempts) -> None:
        self._drawer, self._attempts = drawer, attempts

    async def fit(self, params: ImageParams, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[ImageParams, Any]:
        return await self._planned(partial(self._drawer.fit, params, images, mask))

    async def script(self, params: ImageParams, messages: list[Message]) -> tuple[ImageParams, Any]:
        return await self._planned(partial(self._drawer.script, params, messages))

    def draw(self, params: ImageParams, given: Any, embeddings: list[Any]) -> AsyncGenerator[GeneratedImage, None]:
        """The images start again from their seeds. What has been passed on is not sent twice."""
        sent: set[tuple[int, int | None]] = set()

        async def rest() -> AsyncGenerator[GeneratedImage, None]:
            if all((index, None) in sent for index in range(params.n)):
                return
            async with aclosing(self._drawer.draw(params, given.value, list(map(_value, embeddings)))) as pictures:
                async for picture in pictures:
                    if (picture.index, picture.preview) not in sent:
                        sent.add((picture.index, picture.preview))
                        yield picture

        return self._attempts.stream("diffusion", rest, partial(_restore, [given, *embeddings]))

    async def _planned(self, plan: Callable[[], Awaitable[tuple[ImageParams, Any]]]) -> tuple[ImageParams, Any]:
        async def again() -> Any:
            return (await self._planned(plan))[1].value

        params, given = await self._attempts.call("media", plan, partial(_restore, []))
        return params, _Made(given, again)


def _value(result: Any) -> Any:
    return result.value if isinstance(result, _Made) else result


async def _restore(results: list[Any]) -> None:
    made = [result for result in results if isinstance(result, _Made)]
    for result, value in zip(made, await asyncio.gather(*(result.make() for result in made)), strict=True):
        result.value = value
