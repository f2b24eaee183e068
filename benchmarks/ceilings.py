"""What this machine can do at best, at this moment."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from triptych.devices.device import cpu_has_bfloat16


@dataclass(frozen=True)
class Ceilings:
    flops: float
    bytes_a_second: float


def least_seconds(work: Callable[[], object], rounds: int = 8) -> float:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def cpu_ceilings() -> Ceilings:
    """Torch's matmul in the faster of its dtypes, and the sum of an array far larger than the caches."""
    square, array = (
        torch.randn(2048, 2048).to(torch.bfloat16 if cpu_has_bfloat16() else torch.float32),
        torch.ones(2**28),
    )
    return Ceilings(2 * 2048**3 / least_seconds(lambda: square @ square), array.nbytes / least_seconds(array.sum))
