"""The media cache: each image or clip is decoded once and encoded once."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextvars import Context

from triptych.chat.lru import CacheEntry, LruCache
from triptych.graph.calls import Ref
from triptych.types import Embeddings, MediaInfo, MediaSource


class MediaCache:
    """`prepare` runs a model's media stage, and `encode` its encoder.

    Pixels are kept only until they are encoded, in a quarter of the budget, so that a burst of new images cannot
    push out the embeddings, which are far smaller and far costlier to make.
    """

    def __init__(
        self,
        budget: int,
        prepare: Callable[[str, MediaSource], Awaitable[CacheEntry]],
        encode: Callable[[str, CacheEntry], Awaitable[CacheEntry]],
        context: Callable[[], Context] = Context,
    ) -> None:
        # A long video's pixels are over any usual budget, and would be decoded again for the encoder.
        self._pixels = LruCache(budget // 4, keeps_newest=True, context=context)
        self._embeddings = LruCache(budget - budget // 4, context=context)
        self._prepare = prepare
        self._encode = encode
        self._encoding: dict[str, MediaInfo] = {}
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    async def describe(self, model: str, source: MediaSource) -> tuple[MediaInfo, Ref[Embeddings] | None]:
        """Returns the layout of an image or clip, and its embeddings if they are cached. Nothing is encoded."""
        if entry := self._embeddings.peek(source.key):
            self._counts[model].update(lookups=1, hits=1)
            return entry.media_info, entry.payload
        return self._encoding.get(source.key) or (await self._prepared(model, source)).media_info, None

    async def embed(self, model: str, source: MediaSource) -> Ref[Embeddings]:
        async def encode() -> CacheEntry:
            pixels = await self._prepared(model, source)
            self._encoding[source.key] = pixels.media_info
            self._pixels.discard(source.key)
            try:
                return await self._encode(model, pixels)
            finally:
                self._encoding.pop(source.key, None)

        self._counts[model].update(lookups=1, hits=source.key in self._embeddings)
        return (await self._embeddings.get(source.key, encode)).payload

    def forget(self, key: str) -> None:
        self._embeddings.discard(key)

    def stats(self, model: str) -> dict[str, int]:
        return {"cache_hits": self._counts[model]["hits"], "cache_lookups": self._counts[model]["lookups"]}

    @property
    def size(self) -> int:
        return self._pixels.size + self._embeddings.size

    async def _prepared(self, model: str, source: MediaSource) -> CacheEntry:
        async def prepare() -> CacheEntry:
            return await self._prepare(model, source)

        return await self._pixels.get(source.key, prepare)
