"""vLLM's async engine, on an event loop and a thread of its own. The model runs in vLLM's child processes."""

import asyncio
import logging
import os
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from triptych.engines.budget import Budget
from triptych.engines.stream import ChunkPacer, Stream
from triptych.engines.vllm import requests
from triptych.engines.vllm.arguments import engine_arguments
from triptych.engines.vllm.internals import (
    AsyncEngineArgs,
    AsyncLLM,
    GracefulHTTPError,
    LoRARequest,
    UsageContext,
    VLLMClientError,
    current_platform,
    envs,
)
from triptych.engines.vllm.resume import generate_resumed
from triptych.engines.vllm.sleep import VllmMemory
from triptych.engines.vllm.stats import Steps, StepStats
from triptych.engines.vllm.whole_family import NEEDS_TRUST, needs_trust, refusal
from triptych.errors import (
    BadRequest,
    Interrupted,
    LoadError,
    Overloaded,
    TriptychError,
    check_fits,
    grammar_failed,
)
from triptych.models.adapters.weights import write_decoder_part
from triptych.models.processor import Processor
from triptych.runtime.devices.cores import must_share_cores, set_idle_priority, stage_threads
from triptych.runtime.devices.launch_priority import give_way
from triptych.runtime.sleep.memory import sleep_memory
from triptych.settings import ModelSettings
from triptych.types import Embeddings, Prompt, SamplingParams, TokenChunk

logger = logging.getLogger(__name__)

# vLLM sizes its batches for the GPU only if it is told what it is used for.
_AS_A_SERVER = UsageContext.OPENAI_API_SERVER


class VllmEngine:
    embedding_bytes = 0

    def __init__(self, processor: Processor, gpu_memory: float) -> None:
        self._on_gpu = bool(gpu_memory)
        device = "cuda" if gpu_memory else "cpu"
        _set_environment(self._on_gpu, processor.model.settings)
        self._folder = tempfile.TemporaryDirectory(prefix="triptych-vllm-")
        sleep = sleep_memory()
        arguments = engine_arguments(processor, gpu_memory, Path(envs.VLLM_CACHE_ROOT, "triptych"), sleeps=bool(sleep))
        memory = VllmMemory(sleep, arguments["kv_cache_memory_bytes"], self._on_gpu) if sleep else None
        try:
            config = AsyncEngineArgs(**arguments).create_engine_config(_AS_A_SERVER)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise refusal("vLLM refused its arguments", error) from error
        self._encodes_images = not processor.model.has_encoder
        self._counts = dict.fromkeys(("queued", "cache_hits", "cache_lookups", "requests", "generated"), 0)
        self._steps = Steps()
        self._vocabulary = processor.vocabulary
        self._num_active = 0
        self._pacer = ChunkPacer(self._on_gpu)
        self._closed = False
        self._llm: Any = None
        # For a prompt with media, vLLM keeps every token's embedding, outside its own share of the memory.
        embedding_bytes = current_platform.get_device_total_memory() * gpu_memory / 20 if gpu_memory else 2**30
        self._embedding_budget = Budget(
            int(embedding_bytes) // (processor.text_config.hidden_size * config.model_config.dtype.itemsize)
        )
        if sleep and self._on_gpu:
            sleep.reserve(int(embedding_bytes))
        self._adapters = self._write_adapters(processor)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm-engine", daemon=True).start()
        self._processes: set[psutil.Process] = set()
        try:
            asyncio.run_coroutine_threadsafe(self._start(config), self._loop).result()
        except BaseException as error:
            self.close()
            if needs_trust(error):
                raise LoadError(NEEDS_TRUST) from error
            raise
        if memory:
            memory.attach(self._llm, self._loop)
        if not self._on_gpu and processor.model.has_encoder and must_share_cores():
            set_idle_priority(self._processes)
        self.context: int = config.model_config.max_model_len
        self.runtime_info = {
            "engine": "vllm",
            "device": device,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
        }

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], sampling: SamplingParams
    ) -> AsyncGenerator[TokenChunk, None]:
        prompt = await self.with_images(prompt, embeddings)
        check_fits(len(prompt.token_ids) + sampling.max_tokens, self.context)
        async with aclosing(generate_resumed(partial(self._generate, embeddings), prompt, sampling)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def with_images(self, prompt: Prompt, pixels: Sequence[Embeddings]) -> Prompt:
        """Expands the image placeholders of a model that runs whole. Any other prompt is returned as it is."""
        if not (self._encodes_images and prompt.media) or isinstance(prompt, requests.ExpandedPrompt):
            return prompt
        self.check_health()
        expanding = asyncio.run_coroutine_threadsafe(requests.expand(self._llm.renderer, prompt, pixels), self._loop)
        try:
            return await asyncio.wrap_future(expanding)
        except (ValueError, VLLMClientError) as error:
            # vLLM's own message quotes all the processor's input, and the cause has the reason.
            message = f"The model's processor refused the request: {error.__cause__ or error}"
            raise BadRequest(message, "invalid_value", "messages") from error
        except Exception as error:
            raise self._translate_error(error) from error

    async def _generate(
        self, embeddings: Sequence[Embeddings], prompt: Prompt, sampling: SamplingParams
    ) -> AsyncGenerator[TokenChunk, None]:
        self.check_health()
        stream = Stream()
        running = asyncio.run_coroutine_threadsafe(self._run(stream, prompt, embeddings, sampling), self._loop)
        try:
            async for chunk in stream:
                yield chunk
        finally:
            running.cancel()

    def stats(self) -> dict[str, int]:
        return self._steps.load_estimator.stats(self._counts)

    def check_health(self) -> None:
        if self._closed or self._llm.errored:
            raise self._stopped()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._llm:
            self._llm.shutdown()
        # A worker that is stuck in a step outlives vLLM's engine core.
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self._processes, timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._folder.cleanup()

    def _write_adapters(self, processor: Processor) -> dict[str, LoRARequest]:
        adapters = [adapter for adapter in processor.model.adapters.values() if adapter.decoder_layers]
        base = None if processor.model.has_random_weights else processor.model.download()
        lora_requests = {}
        for number, adapter in enumerate(adapters, start=1):
            folder = write_decoder_part(adapter, base, Path(self._folder.name, str(number)))
            lora_requests[adapter.name] = LoRARequest(adapter.name, number, str(folder))
        return lora_requests

    async def _start(self, config: Any) -> None:
        before = set(psutil.Process().children(recursive=True))
        try:
            logger_factory: Any = partial(StepStats, counts=self._counts, steps=self._steps)
            self._llm = AsyncLLM.from_vllm_config(config, stat_loggers=[logger_factory], disable_log_stats=True)
        finally:
            started = set(psutil.Process().children(recursive=True)) - before
            self._processes = {process for process in started if not _is_resource_tracker(process)}
        for name, adapter in self._adapters.items():
            try:
                await self._llm.add_lora(adapter)
            except Exception as error:
                raise LoadError(f"vLLM refused the adapter '{name}': {error}") from error

    async def _run(
        self, stream: Stream, prompt: Prompt, embeddings: Sequence[Embeddings], sampling: SamplingParams
    ) -> None:
        queued = len(prompt.token_ids)
        grammar = prompt.form.grammar
        tokens = []
        logprobs = []
        if not self._num_active:
            self._steps.started_at = time.monotonic()
        self._num_active += 1
        self._pacer.note_request(time.monotonic())
        self._counts["queued"] += queued
        self._counts["requests"] += 1
        try:
            async with (
                self._embedding_budget.hold(queued if prompt.media else 0),
                aclosing(await self._submit(prompt, embeddings, sampling)) as outputs,
            ):
                async for output in outputs:
                    give_way()
                    (new,) = output.outputs
                    cached = output.num_cached_tokens or 0
                    if queued:
                        self._counts["cache_hits"] += cached
                        self._counts["cache_lookups"] += queued
                        self._counts["queued"] -= queued
                        queued = 0
                    tokens += new.token_ids
                    self._counts["generated"] += len(new.token_ids)
                    for token, candidates in zip(new.token_ids, new.logprobs or (), strict=False):
                        logprobs.append(requests.token_logprobs(token, candidates, sampling.logprobs or 0))
                    finish = new.finish_reason
                    if finish:
                        await self._check_end(finish, grammar, tokens)
                    merge = self._pacer.merge_seconds(self._num_active, time.monotonic())
                    if finish or (new.token_ids and stream.is_due(merge)):
                        stream.put(TokenChunk(tokens[stream.sent :], finish, cached, logprobs[stream.sent :]))
        except Exception as error:
            stream.put(self._translate_error(error))
        finally:
            self._num_active -= 1
            self._counts["queued"] -= queued

    async def _check_end(self, reason: str, grammar: str | None, tokens: list[int]) -> None:
        """When its grammar fails, vLLM reports an error, or just ends the answer as if it were complete."""
        if grammar and reason == "error":
            raise grammar_failed()
        if grammar and reason == "stop" and not await asyncio.to_thread(self._vocabulary.accepts, grammar, tokens[:-1]):
            raise grammar_failed()
        if reason not in ("stop", "length"):
            raise RuntimeError(f"it ended with '{reason}'")

    async def _submit(self, prompt: Prompt, embeddings: Sequence[Embeddings], sampling: SamplingParams) -> Any:
        rendered = await requests.engine_input(self._llm.renderer, prompt, embeddings, self._llm.model_config.dtype)
        give_way()
        adapter = self._adapters[sampling.adapter] if sampling.adapter else None
        params = requests.sampling_params(sampling, prompt.form.grammar)
        return self._llm.generate(
            rendered, params, uuid.uuid4().hex, lora_request=adapter, priority=int(sampling.background)
        )

    def _translate_error(self, error: Exception) -> TriptychError:
        if isinstance(error, TriptychError):
            return error
        if isinstance(error, VLLMClientError):
            return BadRequest(f"The vllm engine refused the request: {error}", "unsupported_parameter")
        if isinstance(error, GracefulHTTPError):
            return Overloaded("The vllm engine's queue is full. Retry shortly.", "overloaded")
        if self._closed or self._llm.errored:
            return self._stopped()
        logger.error("A request failed in vLLM", exc_info=error)
        return TriptychError(f"The request failed in the vllm engine: {error.__cause__ or error}", "engine_failed")

    def _stopped(self) -> Interrupted:
        cause = "is shutting down" if self._closed else "has died; see its log"
        return Interrupted(f"The decoder's vllm engine {cause}.", "engine_stopped")


def _set_environment(on_gpu: bool, settings: ModelSettings) -> None:
    """vLLM's child processes inherit these variables."""
    # This process has threads, which a fork would leave in a broken state.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if not on_gpu:
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        os.environ["OMP_NUM_THREADS"] = str(max(stage_threads() // settings.decoder.ranks, 1))
    elif settings.dtype_of("decoder") == "float32":
        # vLLM's Triton attention would otherwise round its operands to TF32.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")


def _is_resource_tracker(process: psutil.Process) -> bool:
    """The resource tracker is Python's own helper. It serves this whole process and ends with it."""
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False
