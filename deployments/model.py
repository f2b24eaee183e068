"""A model's deployments. A replica holds the encoder, the decoder, or with `placement: together` both."""

import logging
import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

import ray

from deployments.loading import Loaded
from deployments.report import Report
from deployments.wire import receive
from triptych.engines.protocol import Engine
from triptych.errors import TriptychError
from triptych.media.store import Held
from triptych.model import Model
from triptych.settings import StageName
from triptych.types import Medium, Options, PageOptions, Prompt, Reading, TextChunk

logger = logging.getLogger("ray.serve")


@contextmanager
def loading(model: Model, names: tuple[StageName, ...]) -> Iterator[Path]:
    """Import torch inside it. It gives the folder for the locks on this machine's cores."""
    start = time.monotonic()
    # Huge pages, for weights that a CPU streams through on every step. Torch reads this once, at its first use.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # vLLM's Ray executor runs in a child process, which must find this cluster.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    logger.info(f"Loading the {' and '.join(names)} of '{model.name}' from {model.settings.source}")
    yield Path(ray.get_runtime_context().get_temp_dir())
    logger.info(f"Loaded '{model.name}' in {time.monotonic() - start:.0f} s")


def load_stages(
    model: Model, names: tuple[StageName, ...], gpu_memory: float
) -> tuple[dict[StageName, Any], dict[str, str]]:
    """The stages, and the facts for their report."""
    with loading(model, names) as lock_folder:
        from triptych.devices.device import claim
        from triptych.engines.choice import open_engine
        from triptych.families import open_family
        from triptych.stages.decoder import Decoder
        from triptych.stages.encoder import Encoder

        family: Any = open_family(model)
        stages: dict[StageName, Any] = {}
        if "encoder" in names:
            device = claim("encoder", model.settings.dtype_of("encoder"), gpu_memory, lock_folder)
            stages["encoder"], facts = Encoder(family, device), device.facts
        if "decoder" in names:
            engine = open_engine(family, gpu_memory, lock_folder, logger.info)
            stages["decoder"], facts = Decoder(family, engine), engine.facts
    logger.info(f"'{model.name}' runs with {facts}")
    return stages, facts


class ModelReplica:
    def __init__(self, model: Model, stages: tuple[StageName, ...], gpu_memory: float) -> None:
        self._model = model.name
        self._loaded = Loaded(model.name, lambda: self._load(model, stages, gpu_memory))

    def _load(
        self, model: Model, names: tuple[StageName, ...], gpu_memory: float
    ) -> tuple[dict[StageName, Any], dict[str, str]]:
        return load_stages(model, names, gpu_memory)

    async def encode(self, pixels: Held) -> AsyncGenerator[Any, None]:
        try:
            embeddings = await self._stage("encoder").encode(await receive(pixels.payload), pixels.medium.adapter)
        except TriptychError as error:
            yield error
        else:
            yield pixels.medium, embeddings.data.nbytes + pixels.medium.nbytes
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

    async def read(self, medium: Medium, references: list[Any], options: PageOptions) -> Reading | TriptychError:
        try:
            return await self._stage("decoder").pages.read(medium, [await receive(r) for r in references], options)
        except TriptychError as error:
            return error

    async def report(self) -> Report:
        if not self._loaded.value:
            return Report({self._model: self._loaded.failure})
        stages, facts = self._loaded.value
        return Report({}, {key: n for stage in stages.values() for key, n in stage.stats().items()}, facts)

    async def check_health(self) -> None:
        if engine := self._engine():
            engine.check_health()

    def __del__(self) -> None:
        if engine := self._engine():
            engine.close()

    def _engine(self) -> Engine | None:
        """None in an encoder's replica, and after a failed load."""
        stages, _ = self._loaded.value or ({}, {})
        return stages["decoder"].engine if "decoder" in stages else None

    def _stage(self, name: StageName) -> Any:
        return self._loaded.get()[0][name]
