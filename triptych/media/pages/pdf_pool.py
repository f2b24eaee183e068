"""A few PDFium processes, started as they are needed. One that crashes or stalls costs one page."""

import os
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing import Pipe
from queue import LifoQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from triptych.errors import BadRequest
from triptych.types import Box, Document, PageInfo

if TYPE_CHECKING:
    from triptych.media.pages.pdfium import Pdf

T = TypeVar("T", covariant=True)


class PdfCall(Protocol[T]):
    """It is pickled, and runs in a PDFium process. Its result must not be None, which asks for the document."""

    def run(self, pdf: "Pdf") -> T: ...


class CountPdfPages:
    def run(self, pdf: "Pdf") -> int:
        return pdf.count()


@dataclass(frozen=True)
class RenderPdfPage:
    index: int
    dpi: int

    def run(self, pdf: "Pdf") -> tuple[np.ndarray, PageInfo]:
        return pdf.render(self.index, self.dpi)


@dataclass(frozen=True)
class RenderPdfBox:
    index: int
    box: Box
    scale: float

    def run(self, pdf: "Pdf") -> np.ndarray:
        return pdf.render_box(self.index, self.box, self.scale)


class PdfPool:
    """It is thread-safe. The processes end when this one does."""

    def __init__(self, size: int, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        # None is the place of a process that has not started yet.
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def call(self, document: Document, call: PdfCall[T]) -> T:
        worker = self._idle.get()
        try:
            if not worker or worker.process.poll() is not None:
                worker = _Worker()
            try:
                result = worker.call(document, call, self._timeout)
            except (EOFError, OSError) as error:
                worker.process.kill()
                worker.process.wait()
                stalled = isinstance(error, TimeoutError)
                cause = f"took over {self._timeout:g} seconds" if stalled else "crashed the PDF reader"
                result = BadRequest(f"reading the PDF {cause}.", "invalid_document")
        finally:
            self._idle.put(worker)
        if isinstance(result, BadRequest):
            raise result
        return result


class _Worker:
    def __init__(self) -> None:
        self._pipe, child_end = Pipe()
        command = [sys.executable, "-m", "triptych.media.pages.pdfium", str(child_end.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        # glibc would otherwise give each page's bitmaps back to the system, and fault them in again for the next.
        environment |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
        self.process = subprocess.Popen(command, pass_fds=[child_end.fileno()], env=environment)
        child_end.close()

    def call(self, document: Document, call: PdfCall[T], timeout: float) -> T | BadRequest:
        key = (document.digest, document.password)
        self._pipe.send((key, call))
        result = self._receive(timeout)
        if result is None:
            self._pipe.send_bytes(document.data)
            self._pipe.send(document.password)
            result = self._receive(timeout)
        return result

    def _receive(self, timeout: float) -> Any:
        if not self._pipe.poll(timeout):
            raise TimeoutError
        return self._pipe.recv()
