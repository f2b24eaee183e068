"""Child processes that convert or write a whole file in one call, such as a DOCX file or a searchable PDF."""

import logging
import sys
import threading
import warnings
from collections import OrderedDict
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar

from triptych.errors import BadRequest
from triptych.media.pages.child_pool import MAX_MEMORY_BYTES, Child, ChildPool, run_as_child
from triptych.types import Document

# The latest few files are kept whatever their size, so that large ones that are read together are converted once.
_MIN_KEPT_FILES = 4
_MAX_KEPT_FILES = 256
_MAX_KEPT_BYTES = 128 * 2**20
# docling imports these if they are installed. torch is slow to load, and with docling_parse it would start LibreOffice
# to draw shapes, which may follow a file's links.
_BARRED_MODULES = ("torch", "transformers", "docling_parse")

T = TypeVar("T", covariant=True)
Converted = tuple[bytes, ...]


class FileCall(Protocol[T]):
    """It is pickled, and runs in a child process."""

    def run(self, data: bytes) -> T: ...


class FilePool:
    """It is thread-safe."""

    def __init__(self, size: int, timeout_seconds: float) -> None:
        self._children = ChildPool("triptych.media.pages.file_pool", "file", size, timeout_seconds)
        self._lock = threading.Lock()
        self._running: dict[object, Future[Converted]] = {}
        # Each has its size in bytes. The one that was used last is at the end.
        self._kept: OrderedDict[object, tuple[Converted, int]] = OrderedDict()

    def call(self, document: Document, call: FileCall[T]) -> T:
        def exchange(child: Child) -> T | BadRequest:
            child.pipe.send(call)
            child.pipe.send_bytes(document.data)
            return child.receive()

        return self._children.run(exchange)

    def convert(self, document: Document, call: FileCall[Converted]) -> Converted:
        """Like `call`, but an equal call on the same file shares the result. It has an entry for each page."""
        key = (document.digest, call)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
            is_first = key not in self._running
            result = self._running.setdefault(key, Future())
        if is_first:
            try:
                pages = self.call(document, call)
                self._keep(key, pages)
                result.set_result(pages)
            except BaseException as error:
                result.set_exception(error)
            finally:
                with self._lock:
                    del self._running[key]
        return result.result()

    def _keep(self, key: object, pages: Converted) -> None:
        with self._lock:
            self._kept[key] = (pages, sum(map(len, pages)))
            while len(self._kept) > _MIN_KEPT_FILES:
                if len(self._kept) <= _MAX_KEPT_FILES and sum(n for _, n in self._kept.values()) <= _MAX_KEPT_BYTES:
                    break
                self._kept.popitem(last=False)


def serve(connection: Connection) -> None:
    while True:
        call = connection.recv()
        data = connection.recv_bytes()
        try:
            result = call.run(data)
        except BadRequest as error:
            result = error.with_traceback(None)
        except MemoryError:
            result = BadRequest(f"the file needs over {MAX_MEMORY_BYTES // 2**30} GiB of memory.", "file_too_large")
        connection.send(result)
        del call, data, result


if __name__ == "__main__":
    # The libraries report each oddity of a user's file, which is nothing for the server's log.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    sys.modules.update(dict.fromkeys(_BARRED_MODULES))  # type: ignore[arg-type]
    run_as_child(serve)
