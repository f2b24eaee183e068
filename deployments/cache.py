"""The cluster's one media cache. It holds references; the bytes stay in the object store of the node that made them."""

from ray.serve.handle import DeploymentHandle

from deployments import metrics
from deployments.backend import ServeBackend
from deployments.request_id import detached
from deployments.server import StageServer
from triptych.chat.cache import MediaCache
from triptych.chat.staged_cache import cache_over
from triptych.graph.client import StageClient
from triptych.graph.media_stage import MEDIA


class CacheReplica(StageServer):
    def __init__(self, max_bytes: int, media: DeploymentHandle, encoders: dict[str, DeploymentHandle]) -> None:
        super().__init__()
        clients = {
            model: StageClient(ServeBackend(model, {MEDIA: media, "encoder": encoder}))
            for model, encoder in encoders.items()
        }
        self._cache = cache_over(max_bytes, lambda model: clients[model], detached)
        self._published = {model: self._cache.stats(model) for model in encoders}

    def find_stage(self, model: str, name: str) -> MediaCache:
        return self._cache

    async def check_health(self) -> None:
        """Serve calls it every few seconds, which suits the metrics too."""
        for model, before in self._published.items():
            self._published[model] = self._cache.stats(model)
            for name, count in self._published[model].items():
                metrics.record(name, model, "encoder", count - before[name])

    async def stats(self) -> tuple[int, dict[str, dict[str, int]]]:
        """The bytes held, and each model's hits and lookups."""
        return self._cache.size, {model: self._cache.stats(model) for model in self._published}
