"""A few PDFium processes, started as they are needed. One that crashes or stalls costs one page."""

import os
import subprocess
import sys
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any

from triptych.errors import BadRequest
from triptych.types import Document


class PdfPool:
    """Safe in threads. The processes end when this one does."""

    def __init__(self, size: int, seconds: float) -> None:
        self._seconds = seconds
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def call(self, document: Document, method: str, *arguments: Any) -> Any:
        """A method of `pdfium.Pdf`."""
        worker = self._idle.get()
        try:
            worker = worker if worker and worker.process.poll() is None else _Worker()
            try:
                result = worker.call(document, method, arguments, self._seconds)
            except (EOFError, OSError) as error:
                worker.process.kill()
                worker.process.wait()
                stalled = isinstance(error, TimeoutError)
                cause = f"took over {self._seconds:g} seconds" if stalled else "crashed the PDF reader"
                result = BadRequest(f"reading the PDF {cause}.", "invalid_document")
        finally:
            self._idle.put(worker)
        if isinstance(result, BadRequest):
            raise result
        return result


class _Worker:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-m", "triptych.media.pages.pdfium", str(theirs.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment)
        theirs.close()

    def call(self, document: Document, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        self._pipe.send(((document.digest, document.password), method, arguments))
        if (result := self._receive(seconds)) is not None:
            return result
        self._pipe.send_bytes(document.data)
        self._pipe.send(document.password)
        return self._receive(seconds)

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()
