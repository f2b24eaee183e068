"""The media cache, joined to the stages that fill it."""

from collections.abc import Callable
from contextvars import Context

from triptych.chat.cache import MediaCache
from triptych.chat.calls import Encode, Preprocess
from triptych.chat.lru import CacheEntry
from triptych.graph.client import StageClient
from triptych.types import MediaSource


def cache_over(
    budget: int, client_of: Callable[[str], StageClient], context: Callable[[], Context] = Context
) -> MediaCache:
    """A cache that reaches each model's `media` and encoder through that model's client."""

    async def prepare(model: str, source: MediaSource) -> CacheEntry:
        (media_info, size), pieces = await client_of(model).store(Preprocess(source))
        return CacheEntry(media_info, pieces, size)

    async def encode(model: str, pixels: CacheEntry) -> CacheEntry:
        size, embeddings = await client_of(model).store(Encode(pixels.payload, pixels.media_info.adapter))
        return CacheEntry(pixels.media_info, embeddings, size + pixels.media_info.nbytes)

    return MediaCache(budget, prepare, encode, context)
