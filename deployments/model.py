"""A model's deployments. A replica holds the encoder, the decoder, or with `placement: together` both."""

import logging
import os
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any

import ray

from deployments.report import Report
from deployments.wire import receive
from triptych.errors import TriptychError, Unavailable, load_failure
from triptych.media.store import Held
from triptych.model import Model
from triptych.settings import StageName
from triptych.types import Options, Prompt, TextChunk

logger = logging.getLogger("ray.serve")


class ModelReplica:
    def __init__(self, model: Model, stages: tuple[StageName, ...], gpu_memory: float) -> None:
        self._model, self._names = model, stages
        self._stages: dict[StageName, Any] = {}
        self._facts: dict[str, str] = {}
        self._failure: Unavailable | None = None
        try:
            # OpenMP keeps a team for each thread that used it, and with more threads than cores it makes them all
            # sleep between operations. This thread's team ends with it.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._load, gpu_memory).result()
        except Exception as error:
            # If a constructor raises, Serve keeps its callers waiting. So stay up, and tell them the cause.
            self._stages.clear()
            self._failure = load_failure(model.name, error)
            logger.error(self._failure.message)

    def _load(self, gpu_memory: float) -> None:
        start = time.monotonic()
        # Huge pages, for weights that a CPU streams through on every step. Torch reads this once, at its first use.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        from triptych.devices.device import claim
        from triptych.families import open_family
        from triptych.stages.decoder import Decoder
        from triptych.stages.encoder import Encoder

        family: Any = open_family(self._model)
        for name in self._names:
            logger.info(f"Loading the {name} of '{self._model.name}' from {self._model.settings.source}")
            device = claim(
                self._model.settings.dtype_of(name), gpu_memory, Path(ray.get_runtime_context().get_temp_dir())
            )
            self._stages[name] = (Encoder if name == "encoder" else Decoder)(family, device)
            self._facts = {"device": device.torch.type, "dtype": device.dtype_name}
        if "decoder" in self._stages:
            self._facts["engine"] = self._stages["decoder"].engine.name
        logger.info(f"Loaded '{self._model.name}' in {time.monotonic() - start:.0f} s: {self._facts}")

    async def encode(self, pixels: Held) -> AsyncGenerator[Any, None]:
        try:
            embeddings = await self._stage("encoder").encode(await receive(pixels.payload))
        except TriptychError as error:
            yield error
        else:
            yield pixels.medium, embeddings.data.nbytes
            yield embeddings

    async def generate(
        self, prompt: Prompt, references: list[Any], options: Options
    ) -> AsyncGenerator[TextChunk | TriptychError, None]:
        try:
            decoder = self._stage("decoder")
            embeddings = [await receive(reference) for reference in references]
            async with aclosing(decoder.generate(prompt, embeddings, options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except TriptychError as error:
            yield error

    async def report(self) -> Report:
        if self._failure:
            return Report({self._model.name: self._failure.message})
        counts = self._stages["encoder"].stats() if "encoder" in self._stages else {}
        if "decoder" in self._stages:
            counts |= self._stages["decoder"].engine.stats()
        return Report({}, counts, self._facts)

    async def check_health(self) -> None:
        if "decoder" in self._stages:
            self._stages["decoder"].engine.check_health()

    def __del__(self) -> None:
        if "decoder" in self._stages:
            self._stages["decoder"].engine.close()

    def _stage(self, name: StageName) -> Any:
        if self._failure:
            raise Unavailable(self._failure.message, self._failure.code)
        return self._stages[name]
