"""The media deployment, which all models share."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from deployments.loading import Loaded
from deployments.report import Report
from triptych.devices.cores import stage_threads
from triptych.errors import TriptychError
from triptych.model import Model
from triptych.settings import Limits
from triptych.types import Blob, Message, Options, Prompt


class MediaReplica:
    def __init__(self, models: list[Model], limits: Limits) -> None:
        import torch

        from triptych.stages.media import Media

        # An image a thread. They have a pool of their own, so that prompts and refusals never wait behind them.
        torch.set_num_threads(1)
        self._image_threads = ThreadPoolExecutor(stage_threads(), "images")
        self._stages = {model.name: Loaded(model.name, partial(Media, model, limits)) for model in models}
        self._counts = {"queued": 0, "decoded": 0}

    async def prepare(self, model: str, blob: Blob) -> AsyncGenerator[Any, None]:
        self._counts["queued"] += 1
        try:
            stage = self._stages[model].get()
            await asyncio.to_thread(stage.check, blob)
            loop = asyncio.get_running_loop()
            medium, pieces = await loop.run_in_executor(self._image_threads, stage.prepare, blob)
        except TriptychError as error:
            yield error
            return
        finally:
            self._counts["queued"] -= 1
        self._counts["decoded"] += 1
        yield medium, sum(piece.nbytes for piece in pieces)
        yield pieces

    async def prompt(self, model: str, messages: list[Message], options: Options) -> Prompt | TriptychError:
        try:
            return await asyncio.to_thread(self._stages[model].get().prompt, messages, options)
        except TriptychError as error:
            return error

    async def report(self) -> Report:
        return Report({name: stage.failure for name, stage in self._stages.items() if stage.failure}, self._counts)
