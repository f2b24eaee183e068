"""Child processes that read users' files, started as they are needed. One that crashes or stalls costs one call."""

import os
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, TypeVar

from triptych.errors import BadRequest

MAX_MEMORY_BYTES = 4 * 2**30

T = TypeVar("T")


class Child:
    def __init__(self, module: str, timeout_seconds: float) -> None:
        self.pipe, child_end = Pipe()
        self._timeout = timeout_seconds
        command = [sys.executable, "-m", module, str(child_end.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        # glibc would otherwise give each page's bitmaps back to the system, and fault them in again for the next.
        environment |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
        self.process = subprocess.Popen(command, pass_fds=[child_end.fileno()], env=environment)
        child_end.close()

    def receive(self) -> Any:
        if not self.pipe.poll(self._timeout):
            raise TimeoutError
        return self.pipe.recv()


class ChildPool:
    """Each process runs `module`. `subject` is what they read, for error messages.

    It is thread-safe. The processes end when this one does.
    """

    def __init__(self, module: str, subject: str, size: int, timeout_seconds: float) -> None:
        self._module = module
        self._subject = subject
        self._timeout = timeout_seconds
        # None is the place of a process that has not started yet.
        self._idle: LifoQueue[Child | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def run(self, exchange: Callable[[Child], T | BadRequest]) -> T:
        """`exchange` has an idle process to itself. An error that it returns is raised."""
        child = self._idle.get()
        try:
            if not child or child.process.poll() is not None:
                child = Child(self._module, self._timeout)
            try:
                result = exchange(child)
            except (EOFError, OSError) as error:
                child.process.kill()
                child.process.wait()
                stalled = isinstance(error, TimeoutError)
                cause = f"took over {self._timeout:g} seconds" if stalled else f"crashed the {self._subject} reader"
                result = BadRequest(f"reading the {self._subject} {cause}.", "invalid_document")
        finally:
            self._idle.put(child)
        if isinstance(result, BadRequest):
            raise result
        return result


def run_as_child(serve: Callable[[Connection], None]) -> None:
    """The main function of a pool's module. It limits the process's memory, and returns when the parent has ended."""
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
