"""Loading that can fail without ending its replica. If a constructor raises, Serve keeps its callers waiting."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from triptych.errors import LoadError, Unavailable, load_failure

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
RETRY_SECONDS = 60


@contextmanager
def importing() -> Iterator[None]:
    """Torch and transformers make millions of lasting objects. Searching them for cycles meanwhile adds a third."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Loaded(Generic[T]):
    """A fault in the checkpoint is final. Other causes, such as a lost network or full memory, are tried again."""

    def __init__(self, model: str, load: Callable[[], T]) -> None:
        self.value: T | None = None
        self.failure = ""
        tried = threading.Event()
        # A thread of its own also takes its OpenMP team with it when it ends. With more OpenMP threads than cores,
        # they would all sleep between operations.
        threading.Thread(target=self._keep_trying, args=(model, load, tried), daemon=True).start()
        tried.wait()

    def get(self) -> T:
        if self.value is None:
            raise Unavailable(self.failure, "model_load_failed")
        return self.value

    def _keep_trying(self, model: str, load: Callable[[], T], tried: threading.Event) -> None:
        while True:
            try:
                self.value, self.failure = load(), ""
                return
            except Exception as error:
                self.failure = load_failure(model, error).message
                logger.error(self.failure, exc_info=not isinstance(error, LoadError))
                if isinstance(error, LoadError):
                    return
            finally:
                tried.set()
            time.sleep(RETRY_SECONDS)
