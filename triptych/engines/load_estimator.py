"""A decoder's work in seconds, as if its batch were full.

One stream keeps an engine busy all the time, so busy time says nothing of its room. But most of such a step is the
reading of the weights, which more streams would share. Each step is therefore charged only its batch's part of that.
"""

import statistics

# The quickest median of this many steps without a prompt is taken for what any step costs.
_BLOCK = 16


class LoadEstimator:
    def __init__(self) -> None:
        self._block: list[float] = []
        self._least = self._prompts = self._answers = 0.0

    def add(self, seconds: float, fullness: float, has_prompt: bool) -> None:
        """`fullness` is the share of the batch or of the KV cache that is taken, whichever is more."""
        if not has_prompt:
            self._block.append(seconds)
            if len(self._block) == _BLOCK:
                self._least = min(self._least or seconds * _BLOCK, statistics.median(self._block))
                self._block.clear()
        shared = min(self._least, seconds)
        self._answers += shared * fullness + (seconds - shared) * (not has_prompt)
        self._prompts += (seconds - shared) * has_prompt

    def stats(self, counts: dict[str, int]) -> dict[str, int]:
        """`counts`, with the work that is done and that is queued. Past prompts and answers set the prices."""
        prompts = counts["queued"] * self._prompts / max(counts["cache_lookups"] - counts["cache_hits"], 1)
        answers = counts["waiting"] * self._answers / max(counts["requests"] - counts["waiting"], 1)
        done = self._prompts + self._answers
        return counts | {"work_ms": round(1000 * done), "queued_ms": round(1000 * (prompts + answers))}
