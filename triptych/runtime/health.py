"""Tells a broken stage from an input that a healthy stage cannot take."""

import logging
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch

from triptych.errors import Interrupted

logger = logging.getLogger(__name__)

# Only torch's GPU allocator has an exception class for it. The CPU's allocator, CUDA and cuBLAS raise `RuntimeError`.
_OUT_OF_MEMORY = "MemoryError|out of memory|can't allocate memory|ALLOC_FAILED"


@dataclass(frozen=True)
class Failure:
    """What is kept of an exception. The exception itself would keep its frames' tensors alive."""

    cause: str
    out_of_memory: bool

    @classmethod
    def logged(cls, error: Exception, message: str) -> "Failure":
        # The traceback is logged as text, because a log handler may keep its records.
        logger.error("%s\n%s", message, "".join(traceback.format_exception(error)))
        cause = f"{type(error).__name__}: {error}"
        return cls(cause, bool(re.search(_OUT_OF_MEMORY, cause)))

    def free_memory(self) -> None:
        """Call it outside the `except` block, once the failed work's tensors have no owner."""
        if self.out_of_memory:
            torch.cuda.empty_cache()


class Health:
    """A stage is broken once it fails on a known-good input. It stays broken, and its replica must be replaced."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._cause: str | None = None

    def check(self) -> None:
        if self._cause:
            raise Interrupted(f"The {self._stage} stage is broken: {self._cause}", f"{self._stage}_failed")

    def fail(self, cause: str) -> None:
        self._cause = cause

    def probe(self, known_good: Callable[[], object]) -> None:
        """Raises `Interrupted` if that work fails."""
        try:
            known_good()
        except Exception as error:
            self.fail(Failure.logged(error, f"The {self._stage} stage failed on a known-good input").cause)
        self.check()
