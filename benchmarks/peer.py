"""transformers' `generate`, timed."""

import time
from itertools import pairwise
from statistics import mean
from typing import Any

import torch


class _Clock:
    """A streamer. It gets the prompt, and then each step's tokens once they are on the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def seconds_a_token(model: Any, inputs: dict[str, Any], tokens: int) -> float:
    """Greedy, with the KV cache on, and not counting the first token."""
    clock = _Clock()
    model.generate(
        **inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, use_cache=True, streamer=clock
    )
    return mean(later - earlier for earlier, later in pairwise(clock.times[1:]))
