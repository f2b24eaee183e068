"""The diffusion stage: conditions in, latents out. Images join and leave its batch between any two steps."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from triptych.errors import Interrupted, TriptychError, Unavailable
from triptych.imagegen.denoiser import Denoiser, Trajectory
from triptych.imagegen.types import ImageParams, Latents, Tensors
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings
from triptych.runtime.worker import DeviceThread

_POLL_SECONDS = 0.005


@dataclass(eq=False)
class _Image:
    params: ImageParams
    begin: Callable[[], Trajectory]
    results: asyncio.Queue[Latents | TriptychError] = field(default_factory=asyncio.Queue)
    trajectory: Any = None
    previews: int = 0
    last_batch: int = -1
    max_batch: int | None = None  # set once a step that it shared has failed


class Diffusion:
    """The first `max_running` images run. Those of one size share a step, and the sizes take turns.

    Background images wait, wherever they have got to, while there is a live one.

    A decoder may share the network. `decoding` says whether that has live requests or, given True, any.
    """

    def __init__(
        self, denoiser: Denoiser, device: Device, max_running: int, decoding: Callable[[bool], bool] = lambda _: False
    ) -> None:
        self._decoding, self._decoders_until = decoding, 0.0
        self._denoiser, self._worker, self._max_running = denoiser, DeviceThread("diffusion", device), max_running
        self._images: list[_Image] = []
        self._last_steps = 1
        self._draining: asyncio.Task[None] | None = None
        self._counts = {"denoising_steps": 0, "denoising_batches": 0, "images": 0}

    async def denoise(
        self, params: ImageParams, seed: int, conditions: Any, start: Tensors | None
    ) -> AsyncGenerator[Latents, None]:
        """Previews, evenly spaced, and then the result. Closing the generator drops the image after this step."""
        self._images.append(
            image := _Image(params, partial(self._denoiser.begin, params, seed, conditions, start or {}))
        )
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            while True:
                if isinstance(result := await image.results.get(), TriptychError):
                    raise result
                yield result
                if result.preview is None:
                    return
        finally:
            self._drop(image)

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        """`queued` is in steps. An image that has not begun counts those that it asks for, or the last one's."""
        begun = [image.trajectory for image in self._images if image.trajectory]
        waiting = [
            image.params.num_inference_steps or self._last_steps for image in self._images if not image.trajectory
        ]
        counts = {"queued": sum(each.steps - each.done for each in begun) + sum(waiting)}
        counts |= {"running": len(begun), "waiting": len(waiting)}
        counts |= self._worker.busy.stats(counts["queued"], self._counts["denoising_steps"])
        return counts | self._counts | self._denoiser.stats()

    async def _drain(self) -> None:
        while batch := self._next_batch():
            if self._gives_way(batch[0].params.background):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            # One that begins is on its own, so that its fault is no other's.
            batch = [image for image in batch if not image.trajectory][:1] or batch
            try:
                if not batch[0].trajectory:
                    batch[0].trajectory = await self._worker.run(batch[0].begin)
                    self._last_steps = batch[0].trajectory.steps
                    continue
                results = await self._worker.run(self._step, batch)
                self._worker.remember(
                    "step", math.prod(batch[0].params.size or ()), partial(self._probe, batch[0].begin)
                )
            except Unavailable as error:
                if len(batch) > 1 and not isinstance(error, Interrupted):
                    self._split(batch)
                    continue
                results = [await self._worker.diagnose("step", error)] * len(batch)
            except TriptychError as error:
                results = [error] * len(batch)
            for image, result in zip(batch, results, strict=True):
                if result:
                    image.results.put_nowait(result)
                    if isinstance(result, TriptychError) or result.preview is None:
                        self._drop(image)

    def _split(self, batch: list[_Image]) -> None:
        """A failed step may have advanced some of its images, so all start again from their seeds, in halves."""
        for image in batch:
            image.trajectory = None
            image.max_batch = len(batch) // 2

    def _probe(self, begin: Callable[[], Trajectory]) -> None:
        self._denoiser.step([begin()])

    def _gives_way(self, background: bool) -> bool:
        """A step takes as long as dozens of tokens, so after each one the decoder gets as much time, not one token."""
        if background and self._decoding(False):
            return True
        return time.monotonic() < self._decoders_until and self._decoding(background)

    def _next_batch(self) -> list[_Image]:
        running = ([image for image in self._images if not image.params.background] or self._images)[
            : self._max_running
        ]
        if not running:
            return []
        longest = min(running, key=lambda image: image.last_batch)
        kind = (longest.params.size, longest.max_batch)
        batch = [image for image in running if (image.params.size, image.max_batch) == kind]
        if longest.max_batch:
            batch = sorted(batch, key=lambda image: image.last_batch)[: longest.max_batch]
        return batch

    def _step(self, batch: list[_Image]) -> list[Any]:
        start = time.monotonic()
        self._denoiser.step([image.trajectory for image in batch])
        self._decoders_until = 2 * time.monotonic() - start
        self._counts["denoising_steps"] += len(batch)
        self._counts["denoising_batches"] += 1
        return [self._record(image) for image in batch]

    def _record(self, image: _Image) -> Latents | None:
        trajectory, image.last_batch = image.trajectory, self._counts["denoising_batches"]
        trajectory.done += 1
        if trajectory.done == trajectory.steps:
            self._counts["images"] += 1
            return Latents(to_embeddings(trajectory.latents))
        if trajectory.done * (image.params.previews + 1) < trajectory.steps * (image.previews + 1):
            return None
        image.previews += 1
        return Latents(to_embeddings(trajectory.guess), image.previews - 1)

    def _drop(self, image: _Image) -> None:
        if image in self._images:
            self._images.remove(image)
