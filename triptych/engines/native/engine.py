"""The engine's loop, on a thread of its own: choose, run, record, draft, send."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from queue import SimpleQueue

from torch import Tensor

from triptych.engines.load_estimator import LoadEstimator
from triptych.engines.native.block_manager import PAGE, BlockManager
from triptych.engines.native.drafts.drafter import Drafter
from triptych.engines.native.drafts.mtp import MtpDrafter
from triptych.engines.native.drafts.text import TextDrafter
from triptych.engines.native.model_runner import Runner
from triptych.engines.native.request import Request
from triptych.engines.native.sampler import Sampled
from triptych.engines.native.scheduler import Scheduler, Work
from triptych.engines.native.sizing import size
from triptych.engines.stream import Stream, merge_seconds
from triptych.errors import Interrupted, check_fits, grammar_failed
from triptych.models.network import Network
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.tuning import pack_linears
from triptych.settings import DecoderSettings
from triptych.text.vocabulary import Vocabulary
from triptych.timing import Stopwatch
from triptych.types import Embeddings, Prompt, SamplingParams, TokenChunk, TokenLogprobs

logger = logging.getLogger(__name__)


class NativeEngine:
    def __init__(
        self, network: Network, vocabulary: Vocabulary, device: Device, settings: DecoderSettings, context: int
    ) -> None:
        self.runtime_info = {"engine": "native", **device.runtime_info}
        self._vocabulary, self._device, self._sizing = vocabulary, device, size(network, device, settings, context)
        self.context = min(context, self._sizing.pages * PAGE)
        self._drafters: list[Drafter] = [
            TextDrafter(vocabulary.backend, vocabulary.size) if name == "text" else MtpDrafter(network)
            for name in settings.drafters
            if name == "text" or network.has_mtp
        ]
        network.taps = tuple(sorted({tap for drafter in self._drafters for tap in drafter.taps}))
        device.ranks.run(pack_linears, network, device, 16)
        self._runner = device.ranks.make(
            Runner, network, device, self._sizing.pages, self._sizing.most_rows, self.context
        )
        self._new_scheduler = lambda: Scheduler(
            BlockManager(self._sizing.pages), settings.max_running, self._sizing.step_tokens
        )
        self._scheduler = self._new_scheduler()
        # Only the engine's thread changes the scheduler and the streams. (stream, None) aborts; None ends the loop.
        self._inbox: SimpleQueue[tuple[Stream, Request | None] | None] = SimpleQueue()
        self._streams: dict[Stream, Request] = {}
        # A step that is already queued on the GPU, and what the runner gave for it.
        self._ahead: tuple[list[Work], tuple[Sampled, Tensor]] | None = None
        self._failure: str | None = None
        self._busy, self._load_estimator = Stopwatch(), LoadEstimator()
        self._requests, self._max_running = 0, settings.max_running
        self._warm_up()
        self._thread = threading.Thread(target=self._loop, name="native-engine", daemon=True)
        self._thread.start()

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], sampling: SamplingParams
    ) -> AsyncGenerator[TokenChunk, None]:
        check_fits(len(prompt.token_ids) + sampling.max_tokens, self.context)
        grammar = prompt.form.grammar
        matcher = await asyncio.to_thread(self._vocabulary.matcher, grammar) if grammar else None
        async with aclosing(self._serve(Request(prompt, embeddings, sampling, matcher))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def export(self, prompt: Prompt, embeddings: Sequence[Embeddings], start: int, background: bool) -> Tensor:
        """The prompt's keys and values from token `start` on, as in `Runner.export`. Each rank keeps its own heads."""
        check_fits(len(prompt.token_ids) + 1, self.context)
        request = Request(prompt, embeddings, SamplingParams(1, background=background))
        request.export_from = start
        async for _ in self._serve(request):
            pass
        assert request.exported is not None
        return request.exported

    async def _serve(self, request: Request) -> AsyncGenerator[TokenChunk, None]:
        stream = Stream(request.background)
        self._inbox.put((stream, request))
        try:
            self.check_health()
            async for chunk in stream:
                yield chunk
        finally:
            self._inbox.put((stream, None))

    def stats(self) -> dict[str, int]:
        scheduler = self._scheduler
        counts = {
            "queued": sum(len(r.tokens) - r.computed for r in (*scheduler.running.copy(), *scheduler.waiting.copy())),
            "cache_hits": scheduler.cached_tokens,
            "cache_lookups": scheduler.prompt_tokens,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            **{name: getattr(scheduler, name) for name in ("steps", "generated", "drafted", "accepted")},
            "busy_ms": self._busy.milliseconds,
            "kv_pages": scheduler.pool.size,
            "kv_pages_held": scheduler.pool.held,
            "requests": self._requests,
        }
        return self._load_estimator.stats(counts)

    def has_requests(self, background: bool) -> bool:
        """Live ones, or with `background` any. Other threads may ask."""
        return any(background or not request.background for request in self._streams.copy().values())

    def check_health(self) -> None:
        if self._failure:
            raise Interrupted(self._failure, "engine_stopped")

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _warm_up(self) -> None:
        """Compile kernels before the first request. It leaves no trace in the counts."""
        requests = [Request(Prompt([0] * 8), (), SamplingParams(2, temperature=1, top_p=0.5))]
        if self._device.is_gpu:
            # A GPU runs other kernels for longer prompts, and for greedy sampling.
            lengths = [length for length in (100, 1000, self._sizing.step_tokens) if length + 2 <= self.context]
            requests += [Request(Prompt([index + 1] * n), (), SamplingParams(2)) for index, n in enumerate(lengths)]
        for request in requests:
            self._scheduler.add(request)
            while self._scheduler.waiting or self._scheduler.running or self._ahead:
                self._step()
        self._scheduler, self._busy, self._load_estimator = self._new_scheduler(), Stopwatch(), LoadEstimator()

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
                message[0].put(Interrupted(reason, "engine_stopped"))
        for stream in self._streams:
            stream.put(Interrupted(reason, "engine_stopped"))

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to do. False means stop."""
        while not self._streams or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            stream, request = message
            if request:
                self._streams[stream] = request
                self._scheduler.add(request)
                self._requests += 1
            elif stream in self._streams:
                self._scheduler.remove(self._streams.pop(stream))
        return True

    def _step(self) -> None:
        merge, scheduler = merge_seconds(len(self._streams), self._device.is_gpu), self._scheduler
        start, pool, ahead, self._ahead = time.perf_counter(), scheduler.pool, self._ahead, None
        works = ahead[0] if ahead else scheduler.schedule()
        fullness = 1.0 if scheduler.waiting else max(len(works) / self._max_running, pool.held / pool.size)
        has_prompt = any(work.end - work.start > work.samples for work in works)
        scheduled = time.perf_counter()
        with self._device.compute_lock(), self._busy.running():
            start += time.perf_counter() - scheduled  # The wait for a turn is another stage's work.
            sampled, hidden = ahead[1] if ahead else self._runner.run(works)
            # Sending wakes threads that want the GIL. While a GPU runs the step, this thread can spare it.
            if self._device.is_gpu:
                self._send(merge)
            if self._can_overlap(works):
                self._overlap(works, sampled)
            else:
                self._finish(works, sampled, hidden)
        self._send(math.inf if self._device.is_gpu else merge)
        self._load_estimator.add(time.perf_counter() - start, fullness, has_prompt)

    def _can_overlap(self, works: list[Work]) -> bool:
        """A draft needs the last token. The text drafter makes them only for pages."""
        if not self._runner.queues or any(not isinstance(drafter, TextDrafter) for drafter in self._drafters):
            return False
        return not any(request.looks_back or (self._drafters and request.prompt.hint) for request, _, _ in works)

    def _overlap(self, works: list[Work], sampled: Sampled) -> None:
        """Queue the next step behind this one, so that the GPU does not wait for this thread between them."""
        taken = self._scheduler.anticipate(works)
        if following := self._scheduler.schedule():
            self._ahead = following, self._runner.run(following, sampled.tokens if any(taken) else None)
        tokens, scores = sampled.collect()
        self._scheduler.settle(works, taken, tokens)
        _note_scores(works, taken, scores)

    def _finish(self, works: list[Work], sampled: Sampled, hidden: Tensor) -> None:
        tokens, scores = sampled.collect()
        for request, _, end in works:
            if request.export_from is not None and end == request.prompt_length and request.pages:
                wanted = range(request.export_from, end)
                request.exported = self._device.ranks.make(self._runner.export, request.pages, wanted)
        taken = self._scheduler.record(works, tokens)
        _note_scores(works, taken, scores)
        self._draft(works, taken, hidden)

    def _draft(self, works: list[Work], taken: list[range], hidden: Tensor) -> None:
        """Each request takes the draft of the first drafter that has one."""
        floor = len(works) / (len(works) + self._sizing.free_rows)
        going_on = {w.request: rows[-1] for w, rows in zip(works, taken, strict=True) if rows and w.request.pages}
        room = self._sizing.most_rows - len(works)
        for drafter in self._drafters:
            if requests := [request for request in going_on if not request.draft and not request.matcher]:
                drafts = drafter.propose(requests, hidden, [going_on[request] for request in requests], floor)
                for request, draft in zip(requests, drafts, strict=True):
                    request.draft = draft[:room]
                    room -= len(request.draft)

    def _send(self, merge: float) -> None:
        for stream, request in list(self._streams.items()):
            start = request.prompt_length + len(request.sampling.resume_tokens) + stream.sent
            if len(request.tokens) > start and (request.finish_reason or stream.is_due(merge)):
                tokens, scores = request.tokens[start:], request.scores[stream.sent :]
                chunk = TokenChunk(tokens, request.finish_reason, request.cached_tokens or 0, scores)
                failed = request.finish_reason and request.matcher and request.matcher.is_error()
                stream.put(grammar_failed() if failed else chunk)
                if request.finish_reason:
                    del self._streams[stream]


def _note_scores(works: list[Work], taken: list[range], scores: dict[int, TokenLogprobs]) -> None:
    for (request, _, _), rows in zip(works, taken, strict=True) if scores else ():
        if (count := request.sampling.logprobs) is not None:
            request.scores += [TokenLogprobs(scores[row].chosen, scores[row].best[:count]) for row in rows]
