"""The engine's loop, on a thread of its own: choose, run, record, send."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from triptych.devices.device import Device
from triptych.devices.tuning import pack_linears
from triptych.engines.native.pages import PAGE, PagePool
from triptych.engines.native.request import Request
from triptych.engines.native.runner import Runner
from triptych.engines.native.scheduler import Scheduler
from triptych.engines.native.sizing import size
from triptych.errors import Unavailable, context_exceeded
from triptych.models.llama import Llama
from triptych.settings import DecoderSettings
from triptych.types import Embeddings, Prompt, Sampling, TokenChunk

logger = logging.getLogger(__name__)

_LONGEST_MERGE_SECONDS = 0.25


@dataclass(eq=False)
class _Stream:
    request: Request
    loop: asyncio.AbstractEventLoop
    chunks: asyncio.Queue[TokenChunk | Unavailable] = field(default_factory=asyncio.Queue)
    sent: int = 0
    sent_at: float = 0.0

    def put(self, item: TokenChunk | Unavailable) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.chunks.put_nowait, item)


class NativeEngine:
    name = "native"

    def __init__(self, network: Llama, device: Device, settings: DecoderSettings, context: int) -> None:
        self._device, self._sizing = device, size(network, device, settings, context)
        self.context = min(context, self._sizing.pages * PAGE)
        pack_linears(network, device, rows=16)
        self._runner = Runner(network, device, self._sizing.pages, settings.max_running, self.context)
        self._scheduler = Scheduler(PagePool(self._sizing.pages), settings.max_running, self._sizing.step_tokens)
        # Only the engine's thread changes the scheduler and the streams. (stream, False) aborts; None ends the loop.
        self._inbox: SimpleQueue[tuple[_Stream, bool] | None] = SimpleQueue()
        self._streams: set[_Stream] = set()
        self._failure: str | None = None
        self._warm_up()
        self._thread = threading.Thread(target=self._loop, name="native-engine", daemon=True)
        self._thread.start()

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], sampling: Sampling
    ) -> AsyncGenerator[TokenChunk, None]:
        if (needed := len(prompt.token_ids) + sampling.max_tokens) > self.context:
            raise context_exceeded(str(needed), self.context)
        stream = _Stream(Request(prompt, embeddings, sampling), asyncio.get_running_loop())
        self._inbox.put((stream, True))
        try:
            self.check_health()
            while True:
                chunk = await stream.chunks.get()
                if isinstance(chunk, Unavailable):
                    raise chunk
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            self._inbox.put((stream, False))

    def stats(self) -> dict[str, int]:
        scheduler = self._scheduler
        return {
            "queued": sum(len(r.tokens) - r.computed for r in (*scheduler.running.copy(), *scheduler.waiting.copy())),
            "cache_hits": scheduler.cached_tokens,
            "cache_lookups": scheduler.prompt_tokens,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "kv_pages": scheduler.pool.size,
            "kv_pages_held": scheduler.pool.held,
        }

    def check_health(self) -> None:
        if self._failure:
            raise Unavailable(self._failure, "engine_stopped")

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _warm_up(self) -> None:
        """Compile kernels before the first request. The prompt is shorter than a page, so nothing is cached."""
        self._scheduler.add(Request(Prompt([0] * 8), (), Sampling(2, temperature=1, top_p=0.5)))
        while self._scheduler.waiting or self._scheduler.running:
            self._step()
        self._scheduler.prompt_tokens = 0

    def _loop(self) -> None:
        reason = "The decoder is shutting down."
        try:
            while self._read_inbox():
                self._step()
        except Exception as error:
            logger.exception("The engine failed")
            reason = f"The decoder's engine failed: {type(error).__name__}: {error}"
        # Set first: a request either sees the failure, or is already in the inbox.
        self._failure = reason
        while not self._inbox.empty():
            if message := self._inbox.get():
                self._streams.add(message[0])
        for stream in self._streams:
            stream.put(Unavailable(reason, "engine_stopped"))

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to do. False means stop."""
        while not self._streams or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            stream, wanted = message
            if wanted:
                self._streams.add(stream)
                self._scheduler.add(stream.request)
            elif stream in self._streams:
                self._streams.remove(stream)
                self._scheduler.remove(stream.request)
        return True

    def _step(self) -> None:
        merge = min(len(self._streams) / self._sizing.chunks_a_second, _LONGEST_MERGE_SECONDS)
        works = self._scheduler.schedule()
        with self._device.turn():
            tokens = self._runner.run(works)
        # Sending wakes threads that want the GIL. While a GPU runs the step, this thread can spare it.
        if self._device.is_gpu:
            self._send(merge)
        self._scheduler.record(works, tokens.tolist())
        self._send(math.inf if self._device.is_gpu else merge)

    def _send(self, merge: float) -> None:
        """A first or last token goes out at once; others once `merge` seconds have passed since the last chunk."""
        now = time.monotonic()
        for stream in list(self._streams):
            request = stream.request
            due = not stream.sent or request.finish_reason or now - stream.sent_at >= merge
            if due and request.generated > stream.sent:
                new = request.tokens[request.prompt_length + stream.sent :]
                stream.put(TokenChunk(new, request.finish_reason, request.cached_tokens or 0))
                stream.sent, stream.sent_at = request.generated, now
                if request.finish_reason:
                    self._streams.remove(stream)
