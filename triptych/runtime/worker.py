"""The one thread on which a stage uses its device."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from triptych.errors import Interrupted, TriptychError, Unavailable
from triptych.runtime.devices.device import Device
from triptych.runtime.health import Failure, Health
from triptych.timing import Stopwatch

T = TypeVar("T")

# Work that has never succeeded has no known-good input, so this many failures mean that the stage is broken.
_MAX_FAILURES_WITHOUT_SUCCESS = 3


class DeviceThread:
    def __init__(self, stage: str, device: Device) -> None:
        self._stage = stage
        self._device = device
        self._thread = ThreadPoolExecutor(1, stage)
        self._queued = 0
        self._done = 0
        self.busy = Stopwatch()
        self.health = Health(stage)
        # For each kind of work, this holds the size of the smallest successful call, and a way to repeat it.
        self._known_good: dict[str, tuple[int, Callable[[], object]]] = {}
        self._failures: Counter[str] = Counter()

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs `work` in the order of the calls. Cancelling drops work that has not started."""
        self._queued += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, work, *arguments))
        finally:
            self._queued -= 1
            self._done += 1

    async def run_checked(self, kind: str, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Like `run`, for work that can be repeated, and so can serve as the health probe after a later failure."""
        try:
            result = await self.run(work, *arguments)
        except Unavailable as error:
            raise await self.diagnose(kind, error) from None
        self.remember(kind, size, partial(work, *arguments))
        return result

    def remember(self, kind: str, size: int, repeat: Callable[[], object]) -> None:
        if kind not in self._known_good or size < self._known_good[kind][0]:
            self._known_good[kind] = (size, repeat)

    async def diagnose(self, kind: str, error: Unavailable) -> Unavailable:
        """Returns one request's `error` if the stage still works, and otherwise `Interrupted`."""
        if isinstance(error, Interrupted):
            return error
        try:
            if kind in self._known_good:
                await self.run(self._known_good[kind][1])
                return error
            self._failures[kind] += 1
            if self._failures[kind] < _MAX_FAILURES_WITHOUT_SUCCESS:
                return error
        except Unavailable as probe_error:
            error = probe_error
        self.health.fail(error.message)
        return Interrupted(error.message, error.code)

    def stats(self) -> dict[str, int]:
        return {"queued": self._queued, **self.busy.stats(self._queued, self._done)}

    def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        self.health.check()
        try:
            with torch.inference_mode(), self._device.compute_lock(), self.busy.running():
                result = work(*arguments)
                # Otherwise a GPU's queue could hold many steps of an image that has been cancelled.
                if self._device.is_gpu:
                    torch.cuda.current_stream().synchronize()
                return result
        except TriptychError:
            raise
        except Exception as error:
            failure = Failure.logged(error, f"The {self._stage} stage failed")
        failure.free_memory()
        self._device.ranks.check_health()
        raise Unavailable(f"The {self._stage} stage failed: {failure.cause}", f"{self._stage}_failed")
