"""Finds the row that crashes a worker, among all the rows that were in the worker at the time."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from triptych.errors import BadRequest, JobError

# A row that was in its worker for this many crashes runs alone. If the worker crashes again, the row is blamed.
_CRASHES_BEFORE_ISOLATION = 2
# The job stops after this many starts of a worker that finished no row, or this many blamed rows with no success.
_MAX_STARTS = 6
_MAX_BLAMED_ROWS = 5
# The names of the markers that stand for no row.
_START = "start"
_SUCCESS = "success"


class CrashLog:
    """A row has a marker file in `folder` while it runs. A restarted worker counts the markers that were left behind.

    A worker that `holds_model` may crash on every row through no fault of theirs, so it blames only a few.
    """

    def __init__(self, folder: Path, holds_model: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        # The suffix of this process's markers, so that each crash leaves a file of its own.
        self._process = secrets.token_hex(4)
        self._crashes = Counter(marker.stem for marker in folder.iterdir())
        (folder / f"{_START}.{self._process}").touch()
        self._has_finished_a_row = False
        self._running: Counter[str] = Counter()
        self._admission = asyncio.Lock()
        self._idle = asyncio.Event()
        self._idle.set()
        blamed = sum(count > _CRASHES_BEFORE_ISOLATION for name, count in self._crashes.items() if name != _START)
        crashes_on_every_row = holds_model and blamed >= _MAX_BLAMED_ROWS and not self._crashes[_SUCCESS]
        self._keeps_dying = crashes_on_every_row or self._crashes[_START] >= _MAX_STARTS

    def check(self) -> None:
        if self._keeps_dying:
            raise JobError("a worker keeps dying before it finishes a row, perhaps for lack of memory")

    @asynccontextmanager
    async def watching(self, key: str) -> AsyncIterator[None]:
        """Wraps the work on one row. Raises `BadRequest` instead if the row has been blamed."""
        name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:24]
        if self._crashes[name] > _CRASHES_BEFORE_ISOLATION:
            self._reset_starts()
            raise BadRequest("it crashed its worker.")
        # A row that runs alone keeps this lock, so that no other row begins.
        async with self._admission:
            if self._crashes[name] == _CRASHES_BEFORE_ISOLATION:
                await self._idle.wait()
                async with self._marked(name):
                    yield
                return
        async with self._marked(name):
            yield

    @asynccontextmanager
    async def _marked(self, name: str) -> AsyncIterator[None]:
        marker = self._folder / f"{name}.{self._process}"
        marker.touch()
        self._running[name] += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._running[name] -= 1
            if not self._running[name]:
                del self._running[name]
                marker.unlink()
            if not self._running:
                self._idle.set()
            self._reset_starts()
        if not self._crashes[_SUCCESS]:
            self._crashes[_SUCCESS] = 1
            (self._folder / _SUCCESS).touch()

    def _reset_starts(self) -> None:
        """Once this process has finished a row, the earlier starts no longer count against the worker."""
        if not self._has_finished_a_row:
            self._has_finished_a_row = True
            for marker in self._folder.glob(f"{_START}.*"):
                marker.unlink()
