"""The media deployment, which all models share."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from deployments.report import Report
from triptych.devices.cores import stage_threads
from triptych.errors import TriptychError, Unavailable, load_failure
from triptych.model import Model
from triptych.settings import Limits
from triptych.types import Blob, Message, Prompt

if TYPE_CHECKING:
    from triptych.stages.media import Media

logger = logging.getLogger("ray.serve")


class MediaReplica:
    def __init__(self, models: list[Model], limits: Limits) -> None:
        import torch

        from triptych.stages.media import Media

        # An image a thread. They have a pool of their own, so that prompts never wait behind them.
        torch.set_num_threads(1)
        self._image_threads = ThreadPoolExecutor(stage_threads(), "images")
        self._stages: dict[str, Media] = {}
        self._failures: dict[str, str] = {}
        self._counts = {"queued": 0, "decoded": 0}
        for model in models:
            try:
                self._stages[model.name] = Media(model, limits)
            except Exception as error:
                self._failures[model.name] = load_failure(model.name, error).message
                logger.error(self._failures[model.name])

    async def prepare(self, model: str, blob: Blob) -> AsyncGenerator[Any, None]:
        self._counts["queued"] += 1
        try:
            loop = asyncio.get_running_loop()
            medium, pieces = await loop.run_in_executor(self._image_threads, self._stage(model).prepare, blob)
        except TriptychError as error:
            yield error
            return
        finally:
            self._counts["queued"] -= 1
        self._counts["decoded"] += 1
        yield medium, sum(piece.nbytes for piece in pieces)
        yield pieces

    async def prompt(self, model: str, messages: list[Message], max_tokens: int | None) -> Prompt | TriptychError:
        try:
            return await asyncio.to_thread(self._stage(model).prompt, messages, max_tokens)
        except TriptychError as error:
            return error

    async def report(self) -> Report:
        return Report(self._failures, self._counts)

    def _stage(self, model: str) -> "Media":
        if model in self._failures:
            raise Unavailable(self._failures[model], "model_load_failed")
        return self._stages[model]
