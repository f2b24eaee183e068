"""Who holds which page of the KV cache, and which pages hold a known prefix. No tensors here."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

PAGE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class BlockManager:
    """Pages are numbered from 1. Page 0 takes the writes and reads of padding."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unheld, oldest first
        self._holders = [0] * (size + 1)
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def fits(self, shared: list[int], new: int, released: list[int]) -> bool:
        """Whether `take` would succeed after `release(released)`."""
        freed = {page for page, count in Counter(released).items() if count == self._holders[page]}
        return new + sum(page in self._idle or page in freed for page in shared) <= self.available + len(freed)

    def take(self, shared: list[int], new: int) -> list[int] | None:
        """Hold the cached pages `shared` and `new` more, or nothing if there is no room."""
        if new + sum(page in self._idle for page in shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(new)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: list[int]) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
