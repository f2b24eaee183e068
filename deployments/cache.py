"""The cluster's one media cache. It holds references; the bytes stay in the object store of the node that made them."""

from ray.serve.handle import DeploymentHandle

from deployments import metrics, wire
from deployments.request_id import detached
from triptych.errors import TriptychError
from triptych.media.cache import MediaCache
from triptych.types import MediaInfo, MediaSource


class CacheReplica:
    def __init__(self, budget: int, media: DeploymentHandle, encoders: dict[str, DeploymentHandle]) -> None:
        self._cache = MediaCache(
            budget,
            prepare=lambda model, source: wire.hold(media, "prepare", model, source),
            encode=lambda model, pixels: wire.hold(encoders[model], "encode", pixels),
            context=detached,
        )
        self._published = {model: self._cache.stats(model) for model in encoders}

    async def describe(self, model: str, source: MediaSource) -> tuple[MediaInfo, object | None] | TriptychError:
        try:
            return await self._cache.describe(model, source)
        except TriptychError as error:
            return error

    async def embed(self, model: str, source: MediaSource) -> list[object] | TriptychError:
        """The reference is in a list, so that it is not resolved on the way."""
        try:
            return [await self._cache.embed(model, source)]
        except TriptychError as error:
            return error

    async def forget(self, key: str) -> None:
        self._cache.forget(key)

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        for model, before in self._published.items():
            self._published[model] = self._cache.stats(model)
            for name, count in self._published[model].items():
                metrics.record(name, model, "encoder", count - before[name])

    async def stats(self) -> tuple[int, dict[str, dict[str, int]]]:
        """The bytes held, and each model's hits and lookups."""
        return self._cache.size, {model: self._cache.stats(model) for model in self._published}
