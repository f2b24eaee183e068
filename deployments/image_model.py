"""An image model's deployments. A replica holds one of its stages, or with `placement: together` all of them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray

from deployments.model import ModelReplica
from deployments.stages import loading
from deployments.wire import receive
from triptych.errors import TriptychError
from triptych.imagegen.studio import Studio
from triptych.imagegen.types import GeneratedImage, ImageParams, Latents
from triptych.models.model import Model
from triptych.settings import ParallelSettings, StageName


class ImageReplica(ModelReplica):
    _group: Any = None

    def _load(
        self, model: Model, names: tuple[StageName, ...], gpu_memory: float
    ) -> tuple[dict[StageName, Any], dict[str, str]]:
        with loading(model, names, gpu_memory) as (gpu_memory, lock_folder):
            from deployments.ranks import RankGroup
            from triptych.chat.encoder import Encoder
            from triptych.imagegen.opening import open_stages

            self._room, place = 2 * model.settings.diffusion.max_running, model.settings.stage(names[-1])
            place = place if isinstance(place, ParallelSettings) else ParallelSettings()
            if place.ranks > 1 and not model.has_random_weights:
                model.download()  # Here, so that a failure is reported as one, and not as a rank's death.
            group = RankGroup(place.ranks, bool(gpu_memory), place.span_nodes)
            try:
                loaded = open_stages(model, names, gpu_memory, lock_folder, group.ranks)
                if isinstance(encoder := loaded[0].get("encoder"), Encoder):
                    encoder.warm_up()
            except BaseException:
                group.close()
                raise
            self._group = group
            return loaded

    async def draw(
        self, params: ImageParams, references: list[Any]
    ) -> AsyncGenerator[GeneratedImage | TriptychError, None]:
        try:
            with self._using("diffusion"):
                given, *embeddings = [await receive(reference) for reference in references]
                async with aclosing(self._studio.draw(params, given, embeddings)) as pictures:
                    async for picture in pictures:
                        yield picture
        except TriptychError as error:
            yield error

    async def condition(self, name: StageName, params: ImageParams, references: list[Any]) -> AsyncGenerator[Any, None]:
        try:
            with self._using(name) as stage:
                given, *embeddings = [await receive(reference) for reference in references]
                results = await stage.condition(params, given, embeddings)
        except TriptychError as error:
            results = [error]
        for result in results:
            yield result

    async def encode_sources(self, references: list[Any]) -> AsyncGenerator[Any, None]:
        try:
            with self._using("vae") as vae:
                results = [None, await vae.encode(await receive(references[0]))]
        except TriptychError as error:
            results = [error]
        for result in results:
            yield result

    async def denoise(
        self, params: ImageParams, seed: int, references: list[Any]
    ) -> AsyncGenerator[Latents | TriptychError, None]:
        try:
            with self._using("diffusion") as diffusion:
                conditions, start = [reference and await receive(reference) for reference in references]
                async with aclosing(diffusion.denoise(params, seed, conditions, start)) as results:
                    async for latents in results:
                        yield replace(latents, data=await asyncio.to_thread(ray.put, latents.data))
        except TriptychError as error:
            yield error

    async def decode(self, params: ImageParams, references: list[Any]) -> bytes | TriptychError | None:
        try:
            with self._using("vae") as vae:
                return await vae.decode(params, await receive(references[0]))
        except TriptychError as error:
            return error

    async def check_health(self) -> None:
        await super().check_health()
        if self._group:
            await asyncio.to_thread(self._group.check_health)

    @cached_property
    def _studio(self) -> Any:
        stages = self._loaded.get()[0]
        return Studio(stages, self._room) if len(stages) > 1 else stages["diffusion"]
