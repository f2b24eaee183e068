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
_MOST_GUILTY, _MOST_STARTS = 5, 6
_START, _SUCCESS = "start", "success"


class CrashLog:
    """A row leaves a mark in `folder` while it runs. The worker that takes a dead one's place finds what is left.

    With `holds_model`, the worker holds a model, and so may die of every row for no fault of theirs.
    """

    def __init__(self, folder: Path, holds_model: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._life, self._running = folder, secrets.token_hex(4), Counter[str]()
        self._crashes = Counter(mark.stem for mark in folder.iterdir())
        (folder / f"{_START}.{self._life}").touch()
        self._fresh, self._door, self._empty = True, asyncio.Lock(), asyncio.Event()
        self._empty.set()
        guilty = sum(count > _SUSPECT for name, count in self._crashes.items() if name != _START)
        self._hopeless = self._crashes[_START] >= _MOST_STARTS
        self._hopeless |= holds_model and guilty >= _MOST_GUILTY and not self._crashes[_SUCCESS]

    def check(self) -> None:
        if self._hopeless:
            raise JobError("a worker keeps dying before it finishes a row, perhaps for lack of memory")

    def _note_progress(self) -> None:
        for mark in self._folder.glob(f"{_START}.*") if self._fresh else ():
            mark.unlink()
        self._fresh = False

    @asynccontextmanager
    async def watching(self, key: str) -> AsyncIterator[None]:
        name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:24]
        if self._crashes[name] > _SUSPECT:
            self._note_progress()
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
            self._note_progress()
        if not self._crashes[_SUCCESS]:
            self._crashes[_SUCCESS] = 1
            (self._folder / _SUCCESS).touch()
