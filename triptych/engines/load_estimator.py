"""Estimates a decoder's work in seconds, as if its batch were full.

One stream keeps an engine busy all the time, so busy time says nothing of its spare capacity. But most of such a step
is spent reading the weights, which more streams would share. So a step is charged for that fixed cost only in
proportion to how full its batch is.
"""

import statistics

# A step's fixed cost is the lowest median duration over this many decoding steps.
_WINDOW = 16


class LoadEstimator:
    def __init__(self) -> None:
        self._window: list[float] = []
        self._fixed_cost = 0.0
        self._prefill_seconds = 0.0
        self._decode_seconds = 0.0

    def add(self, seconds: float, fullness: float, has_prompt: bool) -> None:
        """`fullness` is the share of the batch or of the KV cache that is taken, whichever is more."""
        if not has_prompt:
            self._window.append(seconds)
            if len(self._window) == _WINDOW:
                self._fixed_cost = min(self._fixed_cost or seconds * _WINDOW, statistics.median(self._window))
                self._window.clear()
        fixed = min(self._fixed_cost, seconds)
        if has_prompt:
            self._decode_seconds += fixed * fullness
            self._prefill_seconds += seconds - fixed
        else:
            self._decode_seconds += fixed * fullness + (seconds - fixed)

    def stats(self, counts: dict[str, int]) -> dict[str, int]:
        """Adds to `counts` the work done and the work queued, which is priced by past prompts and answers."""
        queued_prefill = (
            counts["queued"] * self._prefill_seconds / max(counts["cache_lookups"] - counts["cache_hits"], 1)
        )
        queued_decode = counts["waiting"] * self._decode_seconds / max(counts["requests"] - counts["waiting"], 1)
        done = self._prefill_seconds + self._decode_seconds
        return counts | {"work_ms": round(1000 * done), "queued_ms": round(1000 * (queued_prefill + queued_decode))}
