"""Finding the row that crashes a worker, among all those that were in it at the time."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from triptych.errors import BadRequest, JobError

# A row that was in its worker for this many crashes runs alone. One more crash is its own.
_SUSPECT = 2
_MOST_BEFORE_A_SUCCESS = 5


class CrashLog:
    """A row leaves a mark in `folder` while it runs. The worker that takes a dead one's place finds what is left."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._life, self._running = folder, secrets.token_hex(4), Counter[str]()
        self._crashes = Counter(mark.stem for mark in folder.iterdir())
        self._door, self._empty = asyncio.Lock(), asyncio.Event()
        self._empty.set()

    @asynccontextmanager
    async def watching(self, key: str) -> AsyncIterator[None]:
        name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:24]
        if self._crashes[name] > _SUSPECT:
            guilty = sum(count > _SUSPECT for count in self._crashes.values())
            if guilty >= _MOST_BEFORE_A_SUCCESS and not self._crashes["success"]:
                raise JobError("a worker dies on every row, perhaps for lack of memory")
            raise BadRequest("it crashed its worker.")
        async with self._door:
            if self._crashes[name] == _SUSPECT:
                await self._empty.wait()
                async with self._marked(name):
                    yield
                return
        async with self._marked(name):
            yield

    @asynccontextmanager
    async def _marked(self, name: str) -> AsyncIterator[None]:
        mark = self._folder / f"{name}.{self._life}"
        mark.touch()
        self._running[name] += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._running[name] -= 1
            if not self._running[name]:
                del self._running[name]
                mark.unlink()
            if not self._running:
                self._empty.set()
        if not self._crashes["success"]:
            self._crashes["success"] = 1
            (self._folder / "success").touch()
