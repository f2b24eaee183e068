"""The chat task: messages with images in, text out."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from triptych.errors import BadRequest, TriptychError
from triptych.media.fetch import Fetcher
from triptych.model import Model
from triptych.settings import Limits
from triptych.tasks.stages import Stages
from triptych.tasks.timing import Timing
from triptych.types import Blob, FileUrl, ImageUrl, Medium, Message, Options, PageOf, TextChunk

T = TypeVar("T")


@dataclass(frozen=True)
class Chat:
    model: Model
    stages: Stages
    limits: Limits

    async def run(self, messages: list[Message], options: Options, timing: Timing) -> AsyncGenerator[TextChunk, None]:
        """Everything that can refuse the request comes before the encoder. Closing the generator stops the work."""
        fetcher, blobs = Fetcher(self.limits), dict[ImageUrl, Blob]()
        self._check(_parts(messages, (ImageUrl, FileUrl)))
        if files := _parts(messages, FileUrl):
            with timing.stage("media"):
                pages = dict(zip(files, await _for_each(partial(self._pages, fetcher), files), strict=True))
            messages = [replace(m, parts=tuple(each for p in m.parts for each in pages.get(p, [p]))) for m in messages]
        images = _parts(messages, ImageUrl)
        self._check(images)

        async def describe(image: ImageUrl) -> tuple[Medium, object | None]:
            data = await fetcher.fetch(image.url) if isinstance(image.url, str) else image.url
            blobs[image] = await asyncio.to_thread(self.model.blob, data, image.detail, options.adapter)
            return await self.stages.describe(blobs[image])

        async def embed(image: ImageUrl) -> object:
            cached = found[image][1]
            return await self.stages.embed(blobs[image]) if cached is None else cached

        with timing.stage("media"):
            found = dict(zip(images, await _for_each(describe, images), strict=True))
            described = [
                replace(m, parts=tuple(found[p][0] if isinstance(p, ImageUrl) else p for p in m.parts))
                for m in messages
            ]
            prompt = await self.stages.prompt(described, options)
        with timing.stage("encoder"):
            embeddings = await _for_each(embed, images)
        blobs.clear()
        with timing.stage("decoder"):
            async with aclosing(self.stages.generate(prompt, embeddings, options)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _pages(self, fetcher: Fetcher, file: FileUrl) -> list[ImageUrl]:
        """The model sees each page as an image."""
        document, count = await self.stages.open(await fetcher.fetch(file.url), None, to_parse=False)
        return [ImageUrl(PageOf(document, index), "auto", file.param) for index in range(count)]

    def _check(self, images: list[ImageUrl | FileUrl]) -> None:
        if images and not self.model.has_encoder:
            raise BadRequest(f"model '{self.model.name}' reads only text.", "unsupported_content").at(images[0].param)
        if len(images) > self.limits.max_images:
            raise BadRequest(
                f"The request has {len(images)} images or pages, over the limit of {self.limits.max_images}.",
                "too_many_images",
                "messages",
            )


def _parts(messages: list[Message], kind: Any) -> list[Any]:
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


async def _for_each(work: Callable[[Any], Awaitable[T]], images: Iterable[ImageUrl | FileUrl]) -> list[T]:
    """All at once. The first failure cancels the rest, and a refusal names its image."""

    async def named(image: ImageUrl | FileUrl) -> T:
        try:
            return await work(image)
        except TriptychError as error:
            raise (error.at(image.param) if isinstance(error, BadRequest) else error) from None

    tasks = [asyncio.create_task(named(image)) for image in images]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
