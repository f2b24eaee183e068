"""Loading that can fail without ending its replica. If a constructor raises, Serve keeps its callers waiting."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from triptych.errors import LoadError, Unavailable, load_failure
from triptych.runtime.checkpoints.source import is_hub_outage

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
RETRY_SECONDS = 60
# A failure's message ends with one of these unless it is final. Only the message reaches /health and the callers.
WILL_RETRY = "Triptych will try again"
WAITS_FOR_HUB = f"{WILL_RETRY} until the hub is back"


def failure_message(model: str, error: Exception) -> str:
    message = load_failure(model, error).message
    if is_hub_outage(error):
        return f"{message.rstrip('.')}. {WAITS_FOR_HUB}."
    return message if isinstance(error, LoadError) else f"{message.rstrip('.')}. {WILL_RETRY}."


def retry_pauses() -> Iterator[float]:
    pause = 5
    while True:
        yield min(pause, RETRY_SECONDS)
        pause = min(2 * pause, RETRY_SECONDS)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector. With it on, torch and transformers take a third longer to import."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def shorten_python_pauses() -> None:
    """For a process that has loaded its model. A GPU idles whenever the thread that launches its kernels is held up."""
    # A full collection would otherwise visit every object of torch, transformers and the model.
    gc.collect()
    gc.freeze()
    # Each launch gives up the GIL, and by default a busy thread keeps it for 5 ms before it comes back.
    sys.setswitchinterval(0.0005)


class Loaded(Generic[T]):
    """A value, or why it failed to load. A bad checkpoint is final, while a hub outage or full memory is retried."""

    def __init__(self, model: str, load: Callable[[], T]) -> None:
        self.value: T | None = None
        self.failure = ""
        first_attempt_ended = threading.Event()
        # The loading thread's OpenMP threads end with it. If they stayed, there would be more OpenMP threads than
        # cores, and all of them would sleep between operations.
        threading.Thread(target=self._keep_trying, args=(model, load, first_attempt_ended), daemon=True).start()
        first_attempt_ended.wait()

    def get(self) -> T:
        if self.value is None:
            raise Unavailable(self.failure, "model_load_failed")
        return self.value

    def _keep_trying(self, model: str, load: Callable[[], T], first_attempt_ended: threading.Event) -> None:
        for pause in retry_pauses():
            try:
                self.value = load()
                self.failure = ""
                return
            except Exception as error:
                self.failure = failure_message(model, error)
                logger.error(self.failure, exc_info=not isinstance(error, LoadError))
                if WILL_RETRY not in self.failure:
                    return
            finally:
                first_attempt_ended.set()
            time.sleep(pause)
