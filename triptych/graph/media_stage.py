"""The `media` stage, which runs every model's processor on CPU threads that the models share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from triptych.timing import Stopwatch
from triptych.types import Document

MEDIA = "media"

T = TypeVar("T")
Processor = TypeVar("Processor", covariant=True)
# Each has its own threads, so that a prompt never waits behind images, nor an image behind a long video.
Queue = Literal["quick", "images", "clips"]


class MediaThreads:
    def __init__(self, threads: int) -> None:
        self._pools = {"images": ThreadPoolExecutor(threads, "images"), "clips": ThreadPoolExecutor(threads, "clips")}
        self._busy = Stopwatch()
        self._queued = 0
        self._decoded = 0

    async def run(self, work: Callable[[], T], queue: Queue = "quick") -> T:
        """Cancelling drops work that has not started."""
        return await asyncio.get_running_loop().run_in_executor(self._pools.get(queue), self._busy.running()(work))

    async def decode(self, work: Callable[[], T], queue: Queue) -> T:
        """`run`, for decoding an image or a clip. The autoscaler goes by the count of these."""
        self._queued += 1
        try:
            result = await self.run(work, queue)
        finally:
            self._queued -= 1
        self._decoded += 1
        return result

    def stats(self) -> dict[str, int]:
        return {"queued": self._queued, "decoded": self._decoded} | self._busy.stats(self._queued, self._decoded)


@dataclass(frozen=True)
class MediaStage(Generic[Processor]):
    """What a call to `media` is given."""

    processor: Processor
    threads: MediaThreads


async def load_document_bytes(document: Document) -> Document:
    """A task's document holds a reference to its bytes. A processor needs the bytes."""
    return replace(document, data=await document.data.get())
