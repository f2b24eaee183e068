"""Lets only one job at a time write to an output folder."""

import fcntl
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from triptych.errors import JobError
from triptych.jobs import storage

LOCK = ".lock"
_LEASE_SECONDS = 120
# Two jobs that write the lease at the same moment both see the final one after this long.
_SETTLE_SECONDS = 2


@contextmanager
def locked(folder: str) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each write, and every few seconds. It raises if the folder is no longer ours."""
    if folder.startswith(storage.S3):
        lease = _Lease(folder)
        try:
            yield lease.renew
        finally:
            # The lease runs out by itself, and an error here would hide the one that stopped the job.
            with suppress(JobError):
                lease.release()
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another job is writing to {folder}") from None
        yield lambda: None


class _Lease:
    """pyarrow has no conditional write to S3. So a job writes its token, waits, and checks that it is still there."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._token = secrets.token_hex(8)
        self._renewed = 0.0
        holder = self._holder()
        died = holder.get("host") == socket.gethostname() and not psutil.pid_exists(holder["pid"])
        left = holder.get("until", 0) - time.time()
        if left > 0 and not died:
            raise JobError(f"a job on {holder['host']} is writing to {folder}. If it has died, retry in {left:.0f} s")
        self._write()
        time.sleep(_SETTLE_SECONDS)
        self.renew()

    def renew(self) -> None:
        if time.monotonic() - self._renewed < _SETTLE_SECONDS:
            return
        if self._holder().get("token") != self._token:
            raise JobError(f"another job is writing to {self._folder}")
        self._write()

    def release(self) -> None:
        if self._holder().get("token") == self._token:
            storage.delete(f"{self._folder}/{LOCK}")

    def _holder(self) -> dict:
        try:
            return dict(json.loads(storage.read(f"{self._folder}/{LOCK}")))
        except FileNotFoundError:
            return {}

    def _write(self) -> None:
        self._renewed = time.monotonic()
        ours = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        storage.write(f"{self._folder}/{LOCK}", json.dumps(ours | {"until": time.time() + _LEASE_SECONDS}).encode(), "")
