"""The chat task: messages with media in, text out."""

import asyncio
import hashlib
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from triptych.errors import BadRequest, context_exceeded, invalid
from triptych.graph.pending import PendingCalls
from triptych.graph.stages import Stages
from triptych.media.fetch import Fetcher
from triptych.media.precomputed import adopt
from triptych.models.model import Model
from triptych.settings import Limits
from triptych.timing import Timing
from triptych.types import (
    ChatOptions,
    ClipRef,
    ClipUrl,
    Document,
    FileUrl,
    ImageUrl,
    MediaInfo,
    MediaSource,
    Message,
    Modality,
    PageRef,
    Precomputed,
    TextChunk,
)

T = TypeVar("T")
Source = ImageUrl | ClipUrl | Precomputed

# Of one request's images, pages and clips. A `media` replica has this many threads at most.
_MAX_DECODING = 8


@dataclass(frozen=True)
class ChatTask:
    model: Model
    stages: Stages
    limits: Limits
    expected: PendingCalls = field(default_factory=PendingCalls)

    async def run(
        self, messages: list[Message], options: ChatOptions, timing: Timing
    ) -> AsyncGenerator[TextChunk, None]:
        """Closing the generator stops the work."""
        to_prompt = partial(self.stages.prompt, options=options)
        with self.expected(decoder=1):
            prompt, embeddings = await self.encode(messages, options.adapter, to_prompt, timing)
            with timing.stage("decoder"):
                async with aclosing(self.stages.generate(prompt, embeddings, options)) as chunks:
                    async for chunk in chunks:
                        yield chunk

    async def encode(
        self,
        messages: list[Message],
        adapter: str | None,
        to_prompt: Callable[[list[Message]], Awaitable[T]],
        timing: Timing,
    ) -> tuple[T, list[object]]:
        """The prompt, and its media's embeddings. Everything that can refuse the request comes before the encoder."""
        if not self.model.has_decoder:
            raise BadRequest(f"'{self.model.name}' only makes images.", "unsupported_model").at("model")
        fetcher, blobs = Fetcher(self.limits), dict[Source, MediaSource]()
        self._check(_parts(messages, Source | FileUrl))
        if files := _parts(messages, FileUrl):
            with timing.stage("media"), self.expected(encoder=len(files)):
                pages = dict(zip(files, await for_each(partial(self._pages, fetcher), files), strict=True))
            messages = [replace(m, parts=tuple(each for p in m.parts for each in pages.get(p, [p]))) for m in messages]
        sources = _parts(messages, Source)
        self._check(sources)
        videos = sum(isinstance(source, ClipUrl) and source.options.kind == "video" for source in sources)

        async def read(source: ImageUrl | ClipUrl) -> None:
            data = await self._read(fetcher, source, videos)
            blobs[source] = await asyncio.to_thread(self.model.media_source, data, source.detail, adapter)

        async def embed(source: Source) -> object:
            cached = found[source][1]
            return await self.stages.embed(blobs[source]) if cached is None else cached

        with timing.stage("media"), self.expected(encoder=len(_parts(messages, ImageUrl | ClipUrl))):
            await for_each(read, _parts(messages, ImageUrl | ClipUrl))
            found = dict(zip(sources, await self._describe(sources, blobs), strict=True))
            described = [
                replace(m, parts=tuple(found[p][0] if isinstance(p, Source) else p for p in m.parts)) for m in messages
            ]
            prompt = await to_prompt(described)
        with timing.stage("encoder"), self.expected(encoder=sum(cached is None for _, cached in found.values())):
            return prompt, await for_each(embed, sources)

    async def _describe(
        self, sources: list[Source], blobs: dict[Source, MediaSource]
    ) -> list[tuple[MediaInfo, object | None]]:
        """Decodes a few at a time, so that other requests get their turn, and stops once they overflow the context.

        An image's header gives its tokens. Those of a page or a clip are known only once it is decoded.
        """
        context = await self.stages.check_context(list(blobs.values())) if len(sources) > 1 else sys.maxsize
        decoding = asyncio.Semaphore(_MAX_DECODING)
        tokens = 0

        async def describe(source: Source) -> tuple[MediaInfo, object | None]:
            nonlocal tokens
            if isinstance(source, Precomputed):
                return await self._adopt(source)
            async with decoding:
                if tokens > context:
                    raise context_exceeded(f"over {tokens}", context)
                media_info, embeddings = await self.stages.describe(blobs[source])
                tokens += media_info.tokens
            return media_info, embeddings

        return await for_each(describe, sources)

    async def _pages(self, fetcher: Fetcher, file: FileUrl) -> list[ImageUrl]:
        """The model sees each page as an image."""
        document, count = await self.stages.open(await fetcher.fetch(file.url), None, to_parse=False)
        return [ImageUrl(PageRef(document, index), "auto", file.param) for index in range(count)]

    async def _read(self, fetcher: Fetcher, source: ImageUrl | ClipUrl, videos: int) -> bytes | PageRef | ClipRef:
        if isinstance(source, ImageUrl):
            return await fetcher.fetch(source.url) if isinstance(source.url, str) else source.url
        data = await fetcher.fetch(source.url)
        digest = (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
        document = Document(digest, len(data), await self.stages.share(np.frombuffer(data, np.uint8)))
        return ClipRef(document, replace(source.options, among=videos if source.options.kind == "video" else 1))

    async def _adopt(self, given: Precomputed) -> tuple[MediaInfo, object]:
        media_info, embeddings = await asyncio.to_thread(adopt, given)
        await self.stages.check_layout(media_info, given.rows.shape[1])
        return media_info, await self.stages.share(embeddings)

    def _check(self, parts: list[Source | FileUrl]) -> None:
        reads, most_frames = self.model.registration.reads, self.limits.max_video_frames
        for part in parts:
            if unread := [kind for kind in _kinds(part) if kind not in reads]:
                can = " and ".join(("text", *reads))
                message = f"model '{self.model.name}' reads only {can}" + f", not {unread[0]}" * bool(reads)
                raise BadRequest(f"{message}.", "unsupported_content").at(part.param)
            if isinstance(part, ClipUrl) and (part.options.max_frames or 0) > most_frames:
                raise invalid(part.param, f"max_frames is over the limit of {most_frames}")
        if len(parts) > self.limits.max_images:
            what = "images, pages or clips" if any(isinstance(part, ClipUrl) for part in parts) else "images or pages"
            raise BadRequest(
                f"The request has {len(parts)} {what}, over the limit of {self.limits.max_images}.",
                "too_many_images",
                "messages",
            )


def _kinds(part: Source | FileUrl) -> list[Modality]:
    if isinstance(part, ClipUrl):
        return [part.options.kind, "audio"] if part.options.use_audio else [part.options.kind]
    if isinstance(part, Precomputed) and part.clip:
        return ["video", "audio"] if part.clip.sound_tokens else ["video"]
    return ["image"]


def _parts(messages: list[Message], kind: Any) -> list[Any]:
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


async def for_each(work: Callable[[Any], Awaitable[T]], parts: Iterable[Source | FileUrl]) -> list[T]:
    """All at once. The first failure cancels the rest, and a refusal names its part."""

    async def named(part: Source | FileUrl) -> T:
        try:
            return await work(part)
        except BadRequest as error:
            raise (error if error.param == "messages" else error.at(part.param)) from None

    tasks = [asyncio.create_task(named(part)) for part in parts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
