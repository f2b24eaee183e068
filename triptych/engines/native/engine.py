"""The native engine. Its loop runs on a thread of its own: schedule, run the model, record, draft, and send."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from queue import SimpleQueue

from torch import Tensor

from triptych.engines.load_estimator import LoadEstimator
from triptych.engines.native.block_manager import BLOCK_SIZE, BlockManager
from triptych.engines.native.drafts.choice import make_drafters
from triptych.engines.native.drafts.mtp import MtpDrafter
from triptych.engines.native.drafts.mtp_layer import MtpLayerDrafter
from triptych.engines.native.elastic_cache import ElasticCache
from triptych.engines.native.model_runner import ModelRunner
from triptych.engines.native.multi_step import MultiStepPolicy
from triptych.engines.native.request import Request
from triptych.engines.native.sampler import Sampled
from triptych.engines.native.scheduler import Scheduler, Work
from triptych.engines.native.sizing import MediaLayout, choose_sizing
from triptych.engines.native.state_manager import StateManager
from triptych.engines.stream import ChunkPacer, Stream
from triptych.errors import Interrupted, LoadError, check_fits, grammar_failed
from triptych.models.network import Network, TunedNetwork
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.launch_priority import give_way
from triptych.runtime.devices.quantization import check_has_fp8, quantize_layers
from triptych.runtime.devices.tuning import pack_linears
from triptych.runtime.sleep.memory import SleepMemory
from triptych.settings import DecoderSettings
from triptych.text.vocabulary import Vocabulary
from triptych.timing import Stopwatch
from triptych.types import Embeddings, Prompt, SamplingParams, TokenChunk, TokenLogprobs

logger = logging.getLogger(__name__)

_USUAL_DECODE_ROWS = 16


class NativeEngine:
    def __init__(
        self,
        network: Network,
        vocabulary: Vocabulary,
        device: Device,
        settings: DecoderSettings,
        context: int,
        media: MediaLayout | None = None,
    ) -> None:
        self.runtime_info = {"engine": "native", **device.runtime_info}
        self._vocabulary = vocabulary
        self._device = device
        context = min(context, network.max_context)
        _apply_fp8(network, device, settings)
        self._sizing = choose_sizing(network, device, settings, context, media)
        self.embedding_bytes = self._sizing.embedding_bytes
        self.context = min(context, self._sizing.num_blocks * BLOCK_SIZE)
        self._new_drafters = lambda: make_drafters(settings, network, vocabulary, device)
        self._drafters = self._new_drafters()
        network.taps = tuple(sorted({tap for drafter in self._drafters for tap in drafter.taps}))
        device.ranks.run(pack_linears, network, device, _USUAL_DECODE_ROWS)
        allocate = self._share_memory(device.sleep).allocate_layer if device.sleep else None
        self._runner = device.ranks.make(ModelRunner, network, device, self._sizing, self.context, allocate)
        self._new_scheduler = lambda: Scheduler(
            BlockManager(self._sizing.num_blocks),
            settings.max_running,
            self._sizing.step_tokens,
            StateManager(self._sizing.num_states) if self._sizing.num_states else None,
        )
        self._scheduler = self._new_scheduler()
        # Only the engine's thread changes the scheduler and the streams, so other threads send it messages:
        # (stream, request) adds a request, (stream, None) aborts one, a function is called, and None ends the loop.
        self._inbox: SimpleQueue[tuple[Stream, Request | None] | Callable[[], None] | None] = SimpleQueue()
        self._streams: dict[Stream, Request] = {}
        # This is a step that is already queued on the GPU, with the runner's pending results.
        self._queued_step: tuple[list[Work], tuple[Sampled, Tensor]] | None = None
        self._failure: str | None = None
        self._busy = Stopwatch()
        self._load_estimator = LoadEstimator()
        self._multi_step = MultiStepPolicy()
        self._pacer = ChunkPacer(device.is_gpu)
        self._num_requests = 0
        self._max_running = settings.max_running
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
        """Prefills a prompt, and returns its keys and values from token `start` on. Each rank keeps its own heads."""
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
        requests = (*scheduler.running.copy(), *scheduler.waiting.copy())
        counts = {
            "queued": sum(len(request.tokens) - request.num_computed for request in requests),
            "cache_hits": scheduler.cached_tokens,
            "cache_lookups": scheduler.prompt_tokens,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "steps": scheduler.steps,
            "generated": scheduler.generated,
            "drafted": scheduler.drafted,
            "accepted": scheduler.accepted,
            "busy_ms": self._busy.milliseconds,
            "kv_pages": scheduler.block_manager.num_blocks,
            "kv_pages_held": scheduler.block_manager.num_used,
            "requests": self._num_requests,
        }
        return self._load_estimator.stats(counts)

    def has_requests(self, background: bool) -> bool:
        """Whether it has live requests, or with `background` any requests. Other threads may call this."""
        return any(background or not request.background for request in self._streams.copy().values())

    def check_health(self) -> None:
        if self._failure:
            raise Interrupted(self._failure, "engine_stopped")

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _share_memory(self, memory: SleepMemory) -> ElasticCache:
        memory.hold_weights()
        limits = self._sizing.num_blocks, self._sizing.max_blocks
        cache = ElasticCache(*limits, self._device.torch, lambda: self._scheduler, self._between_steps)
        memory.engine = cache
        return cache

    def _between_steps(self, function: Callable[[], None]) -> None:
        """Runs it on the engine's thread, and waits for it. If it raises, the engine fails."""
        done = threading.Event()

        def run() -> None:
            function()
            done.set()

        self._inbox.put(run)
        while not done.wait(0.1):
            self.check_health()

    def _warm_up(self) -> None:
        """Compile kernels before the first request. This leaves no trace in the stats or the drafters' rates."""
        requests = [Request(Prompt([0] * 8), (), SamplingParams(2, temperature=1, top_p=0.5))]
        if self._device.is_gpu:
            # A GPU runs other kernels for longer prompts, and for greedy sampling.
            lengths = [length for length in (100, 1000, self._sizing.step_tokens) if length + 2 <= self.context]
            requests += [Request(Prompt([index + 1] * n), (), SamplingParams(2)) for index, n in enumerate(lengths)]
        for request in requests:
            self._scheduler.add(request)
            while self._scheduler.waiting or self._scheduler.running or self._queued_step:
                self._step()
        self._scheduler = self._new_scheduler()
        self._drafters = self._new_drafters()
        self._busy = Stopwatch()
        self._load_estimator = LoadEstimator()
        self._multi_step = MultiStepPolicy()

    def _loop(self) -> None:
        reason = "The decoder is shutting down."
        try:
            while self._read_inbox():
                self._step()
        except Exception as error:
            logger.exception("The engine failed")
            reason = f"The decoder's engine failed: {type(error).__name__}: {error}"
        # This is set first, so that a request either sees the failure, or is already in the inbox.
        self._failure = reason
        while not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, tuple):
                message[0].put(Interrupted(reason, "engine_stopped"))
        for stream in self._streams:
            stream.put(Interrupted(reason, "engine_stopped"))

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to do, or the engine sleeps. Returns False if the loop must end."""
        while not self._streams or not self._scheduler.block_manager.num_blocks or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            if callable(message):
                message()
                continue
            stream, request = message
            if request:
                self._streams[stream] = request
                self._scheduler.add(request)
                self._num_requests += 1
                self._pacer.note_request(time.monotonic())
            elif stream in self._streams:
                self._scheduler.remove(self._streams.pop(stream))
        return True

    def _step(self) -> None:
        start = time.perf_counter()
        scheduler = self._scheduler
        merge = self._pacer.merge_seconds(len(self._streams), time.monotonic())
        queued_step = self._queued_step
        self._queued_step = None
        works = queued_step[0] if queued_step else scheduler.schedule()
        cache_usage = scheduler.block_manager.num_used / scheduler.block_manager.num_blocks
        fullness = 1.0 if scheduler.waiting else max(len(works) / self._max_running, cache_usage)
        has_prompt = any(work.end - work.start > work.num_samples for work in works)
        scheduled = time.perf_counter()
        num_steps = 1
        waited = None
        give_way()
        with self._device.compute_lock(), self._busy.running():
            start += time.perf_counter() - scheduled  # Those waits are another stage's work.
            with self._device.launching():
                sampled, hidden = queued_step[1] if queued_step else self._run(works)
                # Sending wakes the event loop, which gives way until the next step is queued.
                if self._device.is_gpu:
                    self._send(merge)
                if overlaps := self._can_overlap(works):
                    num_steps = 1 if has_prompt else max(work.num_samples for work in works)
                    accepted_rows = self._queue_next(works, sampled)
            if overlaps:
                waited = self._resolve(works, accepted_rows, sampled)
            else:
                self._finish(works, sampled, hidden)
        # On a GPU, only first and last tokens go out now. The others go out during the next step.
        self._send(math.inf if self._device.is_gpu else merge)
        seconds = time.perf_counter() - start
        for _ in range(num_steps):
            self._load_estimator.add(seconds / num_steps, fullness, has_prompt)
        if waited is not None and not has_prompt:
            self._multi_step.observe(num_steps, seconds, waited)

    @property
    def _mtp_layer(self) -> MtpLayerDrafter | None:
        return next((drafter for drafter in self._drafters if isinstance(drafter, MtpLayerDrafter)), None)

    def _min_chance(self, works: list[Work]) -> float:
        """How likely a draft token must be to pay for its row."""
        return len(works) / (len(works) + self._sizing.overhead_rows)

    def _run(self, works: list[Work], previous_tokens: Tensor | None = None) -> tuple[Sampled, Tensor]:
        mtp_layer = self._mtp_layer
        guess = mtp_layer is not None and mtp_layer.should_guess(len(works), self._min_chance(works))
        return self._runner.run(works, previous_tokens, guess)

    def _can_overlap(self, works: list[Work]) -> bool:
        """Steps cannot overlap if a drafter needs the last token.

        The text drafter does only for hinted requests, and an MTP layer only while its drafts pay.
        """
        if not self._runner.runs_async or any(isinstance(drafter, MtpDrafter) for drafter in self._drafters):
            return False
        if mtp_layer := self._mtp_layer:
            has_draft = any(request.draft for request, _, _ in works)
            if has_draft or mtp_layer.pays(len(works), self._min_chance(works)):
                return False
        return not any(request.needs_last_token or (self._drafters and request.prompt.hint) for request, _, _ in works)

    def _queue_next(self, works: list[Work], sampled: Sampled) -> list[range]:
        """Queues the next step behind this one, so that the GPU does not wait for this thread between them.

        Returns each work's rows that sample a token.
        """
        accepted_rows = self._scheduler.record_placeholders(works)
        if next_works := self._scheduler.schedule():
            self._queue(next_works, sampled.tokens if any(accepted_rows) else None)
        return accepted_rows

    def _resolve(self, works: list[Work], accepted_rows: list[range], sampled: Sampled) -> float:
        """Records the tokens of a step that has another queued behind it. Returns the seconds that it waited."""
        queued = time.perf_counter()
        tokens, logprobs = sampled.collect()
        waited = time.perf_counter() - queued
        accepted_rows = self._scheduler.resolve_placeholders(works, accepted_rows, tokens)
        _record_logprobs(works, accepted_rows, logprobs)
        if mtp_layer := self._mtp_layer:
            mtp_layer.record(_last_rows(works, accepted_rows), sampled.guesses)
        return waited

    def _queue(self, works: list[Work], previous_tokens: Tensor | None) -> None:
        num_steps = self._multi_step.num_steps if self._runner.runs_multi_step else 1
        if num_steps > 1 and all(map(_is_plain_decode, works)) and self._can_overlap(works):
            works = self._scheduler.add_steps(works, num_steps)
            self._queued_step = works, self._runner.run_multi_step(works, previous_tokens)
        else:
            self._queued_step = works, self._run(works, previous_tokens)

    def _finish(self, works: list[Work], sampled: Sampled, hidden: Tensor) -> None:
        tokens, logprobs = sampled.collect()
        for request, _, end in works:
            if request.export_from is not None and end == request.prompt_length and request.block_table:
                wanted = range(request.export_from, end)
                request.exported = self._device.ranks.make(self._runner.export, request.block_table, wanted)
        accepted_rows = self._scheduler.record(works, tokens)
        _record_logprobs(works, accepted_rows, logprobs)
        last_rows = _last_rows(works, accepted_rows)
        if mtp_layer := self._mtp_layer:
            mtp_layer.record(last_rows, sampled.guesses)
        self._draft(works, last_rows, hidden)

    def _draft(self, works: list[Work], last_rows: dict[Request, int], hidden: Tensor) -> None:
        """Each request takes the draft of the first drafter that has one."""
        min_chance = self._min_chance(works)
        spare_rows = self._sizing.max_rows - len(works)
        for drafter in self._drafters:
            requests = [request for request in last_rows if not request.draft and not request.matcher]
            if requests:
                drafts = drafter.propose(requests, hidden, [last_rows[request] for request in requests], min_chance)
                for request, draft in zip(requests, drafts, strict=True):
                    request.draft = draft[:spare_rows]
                    spare_rows -= len(request.draft)

    def _send(self, merge: float) -> None:
        """Sends each request's new tokens, unless its last chunk went out less than `merge` seconds ago."""
        for stream, request in list(self._streams.items()):
            start = request.prompt_length + len(request.sampling.resume_tokens) + stream.sent
            if len(request.tokens) > start and (request.finish_reason or stream.is_due(merge)):
                tokens = request.tokens[start:]
                logprobs = request.logprobs[stream.sent :]
                chunk = TokenChunk(tokens, request.finish_reason, request.cached_tokens or 0, logprobs)
                failed = request.finish_reason and request.matcher and request.matcher.is_error()
                stream.put(grammar_failed() if failed else chunk)
                if request.finish_reason:
                    del self._streams[stream]


def _apply_fp8(network: Network, device: Device, settings: DecoderSettings) -> None:
    if settings.kv_cache_dtype == "fp8" and device.is_gpu:
        check_has_fp8(device, "kv_cache_dtype: fp8")
    if settings.quantization == "fp8":
        if not isinstance(network, TunedNetwork):
            raise LoadError("on the native engine, quantization: fp8 needs a tuned family; set engine: vllm")
        quantize_layers(network.layers, device)


def _is_plain_decode(work: Work) -> bool:
    request, start, end = work
    return start >= request.prompt_length and start + 1 == end == len(request.tokens)


def _last_rows(works: list[Work], accepted_rows: list[range]) -> dict[Request, int]:
    """For each request that got a token and still runs, the row that sampled its last."""
    return {
        request: rows[-1]
        for (request, _, _), rows in zip(works, accepted_rows, strict=True)
        if rows and request.block_table
    }


def _record_logprobs(works: list[Work], accepted_rows: list[range], logprobs: dict[int, TokenLogprobs]) -> None:
    if not logprobs:
        return
    for (request, _, _), rows in zip(works, accepted_rows, strict=True):
        count = request.sampling.logprobs
        if count is not None:
            request.logprobs += [TokenLogprobs(logprobs[row].chosen, logprobs[row].best[:count]) for row in rows]
