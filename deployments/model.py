"""A model's deployments. A replica holds the encoder, the decoder, or with `placement: together` both."""

import logging
import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from deployments import metrics
from deployments.loading import Loaded
from deployments.meter import Meter
from deployments.report import Report, work_ms
from deployments.stages import load_stages
from deployments.wire import receive
from triptych.engines.protocol import Engine
from triptych.errors import Interrupted, MediaLost, TriptychError
from triptych.media.store import CacheEntry
from triptych.models.model import Model
from triptych.settings import StageName
from triptych.types import ChatOptions, MediaInfo, PageOptions, ParserOutput, Prompt, TextChunk

logger = logging.getLogger("ray.serve")


class ModelReplica:
    def __init__(self, model: Model, stages: tuple[StageName, ...], gpu_memory: float) -> None:
        self._model, self._meter = model.name, Meter(model.name, self._stats)
        self._loaded = Loaded(model.name, lambda: self._load(model, stages, gpu_memory))

    def _load(
        self, model: Model, names: tuple[StageName, ...], gpu_memory: float
    ) -> tuple[dict[StageName, Any], dict[str, str]]:
        return load_stages(model, names, gpu_memory)

    async def encode(self, pixels: CacheEntry) -> AsyncGenerator[Any, None]:
        try:
            with self._using("encoder") as encoder:
                embeddings = await encoder.encode(await receive(pixels.payload), pixels.media_info.adapter)
        except TriptychError as error:
            yield error
        else:
            yield pixels.media_info, embeddings.data.nbytes + pixels.media_info.nbytes
            yield embeddings

    async def generate(
        self, prompt: Prompt, references: list[Any], options: ChatOptions
    ) -> AsyncGenerator[TextChunk | TriptychError, None]:
        try:
            with self._using("decoder") as decoder:
                start, embeddings = time.monotonic(), [await receive(reference) for reference in references]
                async with aclosing(decoder.generate(prompt, embeddings, options)) as chunks:
                    first = await anext(chunks)
                    metrics.record("first_token_seconds", self._model, "decoder", time.monotonic() - start)
                    yield first
                    async for chunk in chunks:
                        yield chunk
        except TriptychError as error:
            yield error

    async def read(
        self, media_info: MediaInfo, references: list[Any], options: PageOptions
    ) -> ParserOutput | TriptychError:
        try:
            with self._using("decoder") as decoder:
                return await decoder.pages.read(media_info, [await receive(r) for r in references], options)
        except TriptychError as error:
            return error

    async def report(self) -> Report:
        if not self._loaded.value:
            return Report({self._model: self._loaded.failure})
        stages = self._stats().values()
        counts = {key: n for stage in stages for key, n in stage.items()}
        counts |= {"queued_ms": sum(stage["queued_ms"] for stage in stages), "work_ms": sum(map(work_ms, stages))}
        return Report({}, counts, self._loaded.value[1])

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._meter.sample()

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        self._meter.publish()
        for stage in self._stages.values():
            if hasattr(stage, "check_health"):
                stage.check_health()

    def __del__(self) -> None:
        if engine := self._engine():
            engine.close()

    @property
    def _stages(self) -> dict[Any, Any]:
        """Empty after a failed load."""
        return self._loaded.value[0] if self._loaded.value else {}

    def _stats(self) -> dict[str, dict[str, int]]:
        return {name: stage.stats() for name, stage in self._stages.items()}

    def _engine(self) -> Engine | None:
        return self._stages["decoder"].engine if "decoder" in self._stages else None

    @contextmanager
    def _using(self, name: StageName) -> Iterator[Any]:
        try:
            with self._meter.call(name):
                yield self._loaded.get()[0][name]
        except MediaLost:
            raise
        except Interrupted as error:
            # Health checks would take ten seconds to notice, and calls that are tried again would keep coming here.
            logger.error("Ending this replica: %s", error.message)
            if (engine := self._engine()) and engine.runtime_info["engine"] == "vllm":
                engine.close()  # Its processes would outlive this one.
            os._exit(1)
