"""The decoder stage. Each of its steps writes one token for every window in the batch."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from triptych.engines.load_estimator import LoadEstimator
from triptych.errors import TriptychError, Unavailable
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.worker import DeviceThread
from triptych.transcription.types import DecodingParams, Window, WindowOutput
from triptych.transcription.whisper.runner import ModelRunner
from triptych.transcription.whisper.sequence import Sequence
from triptych.types import Embeddings

T = TypeVar("T")


class SpeechDecoder:
    def __init__(self, model: Model, device: Device) -> None:
        self._runner = ModelRunner(model, device)
        self._thread = DeviceThread("decoder", device)
        self._thread.remember("decode", 0, self._runner.probe)
        self._waiting: deque[Sequence] = deque()
        # A window is here for as long as its caller waits for it.
        self._results: dict[Sequence, asyncio.Future[WindowOutput]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._counts = {"windows": 0, "steps": 0, "generated": 0}
        self._load = LoadEstimator()

    async def decode(self, embeddings: Embeddings, window: Window, params: DecodingParams) -> WindowOutput:
        """Cancelling frees the window's place in the batch after the current step."""
        sequence = Sequence(embeddings, window, params)
        self._results[sequence] = asyncio.get_running_loop().create_future()
        self._waiting.append(sequence)
        if not self._worker or self._worker.done():
            # The worker serves every caller, so it must not carry this one's request id.
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())
        try:
            return await self._results[sequence]
        finally:
            del self._results[sequence]

    def check_health(self) -> None:
        self._thread.health.check()

    def stats(self) -> dict[str, int]:
        """One recording keeps the decoder busy, so the autoscaler is told how full its steps are."""
        queued = len(self._waiting)
        windows = self._counts["windows"]
        # To the estimator, a window is a request with a prompt of one token.
        load = self._load.stats(
            {
                "queued": queued,
                "waiting": queued,
                "requests": windows + queued,
                "cache_lookups": windows,
                "cache_hits": 0,
            }
        )
        times = {"busy_ms": self._thread.busy.milliseconds, "work_ms": load["work_ms"], "queued_ms": load["queued_ms"]}
        return {"queued": queued, "running": len(self._runner.running), **self._counts, **times}

    async def _work(self) -> None:
        running = self._runner.running
        while self._waiting or running:
            busy_ms = self._thread.busy.milliseconds
            has_prompt = bool(self._waiting) and len(running) < self._runner.capacity
            await self._admit()
            fullness = len(running) / self._runner.capacity
            try:
                if running:
                    await self._run(self._runner.step)
                    self._counts["steps"] += 1
                    self._counts["generated"] += len(running)
                await self._retire()
            except TriptychError as error:
                # The runner checks no input, so this is the device's fault, and the batch's cache is not to be trusted.
                for sequence in running:
                    self._settle(sequence, error)
                running.clear()
            self._load.add((self._thread.busy.milliseconds - busy_ms) / 1000, fullness, has_prompt)

    async def _admit(self) -> None:
        while self._waiting and len(self._runner.running) < self._runner.capacity:
            sequence = self._waiting.popleft()
            try:
                if self._is_wanted(sequence):
                    await self._run(self._runner.prefill, sequence)
                    self._counts["windows"] += 1
            except TriptychError as error:
                self._settle(sequence, error)

    async def _retire(self) -> None:
        for sequence in reversed(self._runner.running.copy()):
            if self._is_wanted(sequence) and not sequence.is_finished:
                continue
            outcome: WindowOutput | TriptychError | None = None
            try:
                if self._is_wanted(sequence):
                    outcome = await self._run(self._runner.result, sequence)
            except TriptychError as error:
                outcome = error
            await self._run(self._runner.remove, sequence)
            if outcome:
                self._settle(sequence, outcome)

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._thread.run(work, *arguments)
        except Unavailable as error:
            raise await self._thread.diagnose("decode", error) from None

    def _is_wanted(self, sequence: Sequence) -> bool:
        return sequence in self._results and not self._results[sequence].done()

    def _settle(self, sequence: Sequence, outcome: WindowOutput | TriptychError) -> None:
        if not self._is_wanted(sequence):
            return
        if isinstance(outcome, TriptychError):
            self._results[sequence].set_exception(outcome)
        else:
            self._results[sequence].set_result(outcome)
