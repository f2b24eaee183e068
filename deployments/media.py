"""The media deployment, which all models share."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from deployments.loading import Loaded, importing
from deployments.meter import Meter
from deployments.report import Report
from deployments.wire import receive
from triptych.errors import TriptychError
from triptych.models.model import Model
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import Limits
from triptych.text.page import Page
from triptych.timing import Stopwatch
from triptych.types import (
    ChatOptions,
    ClipRef,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageInfo,
    PageOptions,
    PageRef,
    ParserOutput,
    Prompt,
)


class MediaReplica:
    @importing()
    def __init__(self, models: list[Model], limits: Limits) -> None:
        import torch

        from triptych.chat.processor import MediaProcessor
        from triptych.imagegen.opening import open_planner
        from triptych.media.pages.source import PageSource

        # An image a thread. They have a pool of their own, so that prompts and refusals never wait behind them.
        torch.set_num_threads(1)
        self._image_threads = ThreadPoolExecutor(stage_threads(), "images")
        # A long video keeps a thread for a minute, which must not hold up images.
        self._clip_threads = ThreadPoolExecutor(stage_threads(), "clips")
        pages = PageSource(limits, processes=stage_threads() + 1)
        self._stages = {
            m.name: Loaded(m.name, partial(MediaProcessor, m, limits, pages)) for m in models if m.has_decoder
        }
        self._planners = {m.name: Loaded(m.name, partial(open_planner, m, limits)) for m in models if m.draws}
        self._counts, self._busy = {"queued": 0, "decoded": 0}, Stopwatch()
        self._meter = Meter("", lambda: {"media": self._stats()}, stage_threads())

    async def prepare(self, model: str, source: MediaSource) -> AsyncGenerator[Any, None]:
        self._counts["queued"] += 1
        try:
            stage = self._stages[model].get()
            if isinstance(source.data, PageRef | ClipRef):
                source = replace(source, data=replace(source.data, document=await _at_hand(source.data.document)))
            await asyncio.to_thread(stage.check, source)
            threads = self._clip_threads if isinstance(source.data, ClipRef) else self._image_threads
            media_info, pieces = await self._in_turn(threads, stage.prepare, source)
        except TriptychError as error:
            yield error
            return
        finally:
            self._counts["queued"] -= 1
        self._counts["decoded"] += 1
        yield media_info, media_info.nbytes + sum(piece.nbytes for piece in pieces)
        yield pieces

    async def check_context(self, model: str, sources: list[MediaSource]) -> int | TriptychError:
        try:
            return await self._in_turn(None, self._stages[model].get().check_context, sources)
        except TriptychError as error:
            return error

    async def prompt(self, model: str, messages: list[Message], options: ChatOptions) -> Prompt | TriptychError:
        try:
            return await self._in_turn(None, self._stages[model].get().prompt, messages, options)
        except TriptychError as error:
            return error

    async def check_layout(self, model: str, media_info: MediaInfo, width: int) -> TriptychError | None:
        try:
            self._stages[model].get().check_layout(media_info, width)
        except TriptychError as error:
            return error
        return None

    async def count_pages(self, model: str, document: Document, to_parse: bool) -> int | TriptychError:
        try:
            return await self._in_turn(None, self._stages[model].get().count_pages, await _at_hand(document), to_parse)
        except TriptychError as error:
            return error

    async def lay_out(
        self, model: str, page: PageRef, page_info: PageInfo, output: ParserOutput, options: PageOptions
    ) -> Page | TriptychError:
        try:
            page = replace(page, document=await _at_hand(page.document))
            stage = self._stages[model].get()
            return await self._in_turn(self._image_threads, stage.lay_out, page, page_info, output, options)
        except TriptychError as error:
            return error

    async def plan(self, model: str, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        """An image model's settled order, and then what its first stage is given."""
        try:
            work = getattr(self._planners[model].get(), method)
            # Only an edit's pictures wait their turn among other images.
            has_pictures = method == "fit" and arguments[1]
            results = await self._in_turn(self._image_threads if has_pictures else None, work, *arguments)
        except TriptychError as error:
            results = [error]
        for result in results:
            yield result

    async def report(self) -> Report:
        failures = {
            name: each.failure for name, each in (*self._stages.items(), *self._planners.items()) if each.failure
        }
        return Report(failures, self._stats())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._meter.sample()

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        self._meter.publish()

    def _stats(self) -> dict[str, int]:
        return self._counts | self._busy.stats(self._counts["queued"], self._counts["decoded"])

    async def _in_turn(self, threads: ThreadPoolExecutor | None, work: Callable[..., Any], *args: Any) -> Any:
        with self._meter.call("media"):
            return await asyncio.get_running_loop().run_in_executor(threads, self._busy.running()(work), *args)


async def _at_hand(document: Document) -> Document:
    return replace(document, data=await receive(document.data))
