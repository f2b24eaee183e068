"""A stage's one thread on its device."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from triptych.devices.device import Device
from triptych.errors import TriptychError, Unavailable
from triptych.settings import StageName
from triptych.timing import Stopwatch

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Worker:
    def __init__(self, stage: StageName, device: Device) -> None:
        self._stage, self._device, self._thread = stage, device, ThreadPoolExecutor(1, stage)
        self._queued, self._done, self.busy = 0, 0, Stopwatch()

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """In the order of the calls. Cancelling drops work that has not started."""
        self._queued += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, work, *arguments))
        finally:
            self._queued, self._done = self._queued - 1, self._done + 1

    def stats(self) -> dict[str, int]:
        return {"queued": self._queued, **self.busy.stats(self._queued, self._done)}

    def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            with torch.inference_mode(), self._device.turn(), self.busy.running():
                result = work(*arguments)
                # Otherwise a GPU's queue could hold many steps of an image that has been cancelled.
                if self._device.is_gpu:
                    torch.cuda.current_stream().synchronize()
                return result
        except TriptychError:
            raise
        except Exception as error:
            logger.exception("The %s stage failed", self._stage)
            self._device.ranks.check_health()
            message = f"The {self._stage} stage failed: {type(error).__name__}: {error}"
            raise Unavailable(message, f"{self._stage}_failed") from error
