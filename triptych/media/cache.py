"""The media cache: each medium is decoded once and encoded once."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextvars import Context

from triptych.media.store import Held, Store
from triptych.types import Blob, Medium


class MediaCache:
    """`prepare` and `encode` run a model's stages.

    Pixels are kept only until they are encoded, in a quarter of the budget, so that a burst of new images cannot
    push out the embeddings, which are far smaller and far dearer.
    """

    def __init__(
        self,
        budget: int,
        prepare: Callable[[str, Blob], Awaitable[Held]],
        encode: Callable[[str, Held], Awaitable[Held]],
        context: Callable[[], Context] = Context,
    ) -> None:
        # A long video's pixels are over any usual budget, and would be decoded again for the encoder.
        self._pixels = Store(budget // 4, keeps_newest=True, context=context)
        self._embeddings = Store(budget - budget // 4, context=context)
        self._prepare, self._encode = prepare, encode
        self._encoding: dict[str, Medium] = {}
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    async def describe(self, model: str, blob: Blob) -> tuple[Medium, object | None]:
        """The medium's layout, and its embeddings if they are ready. Nothing is encoded."""
        if held := self._embeddings.peek(blob.key):
            self._counts[model].update(lookups=1, hits=1)
            return held.medium, held.payload
        return self._encoding.get(blob.key) or (await self._prepared(model, blob)).medium, None

    async def embed(self, model: str, blob: Blob) -> object:
        async def encode() -> Held:
            pixels = await self._prepared(model, blob)
            self._encoding[blob.key] = pixels.medium
            self._pixels.discard(blob.key)
            try:
                return await self._encode(model, pixels)
            finally:
                self._encoding.pop(blob.key, None)

        self._counts[model].update(lookups=1, hits=blob.key in self._embeddings)
        return (await self._embeddings.get(blob.key, encode)).payload

    def forget(self, key: str) -> None:
        self._embeddings.discard(key)

    def stats(self, model: str) -> dict[str, int]:
        return {"cache_hits": self._counts[model]["hits"], "cache_lookups": self._counts[model]["lookups"]}

    @property
    def size(self) -> int:
        return self._pixels.size + self._embeddings.size

    async def _prepared(self, model: str, blob: Blob) -> Held:
        async def prepare() -> Held:
            return await self._prepare(model, blob)

        return await self._pixels.get(blob.key, prepare)
