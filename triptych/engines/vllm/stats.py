"""What vLLM's scheduler reports after each step."""

import time
from typing import Any

from triptych.engines.load_estimator import LoadEstimator
from triptych.engines.vllm.internals import StatLoggerBase


class Steps:
    """vLLM's steps run in another process, so a step is timed from `started_at` until it is reported."""

    def __init__(self) -> None:
        self.load_estimator = LoadEstimator()
        self.started_at = time.monotonic()


class StepStats(StatLoggerBase):
    """A vLLM stat logger that writes into the engine's `counts` and `steps`."""

    def __init__(self, vllm_config: Any, engine_index: int = 0, *, counts: dict[str, int], steps: Steps) -> None:
        self._cache = vllm_config.cache_config
        self._counts = counts
        self._steps = steps
        self._max_running = vllm_config.scheduler_config.max_num_seqs
        counts |= {"running": 0, "waiting": 0, "preemptions": 0, "kv_pages": 0, "kv_pages_held": 0}

    def log_engine_initialized(self) -> None:
        self._counts["kv_pages"] = self._cache.num_gpu_blocks

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, mm_cache_stats: Any = None, engine_idx: int = 0
    ) -> None:
        if scheduler_stats:
            self._time_step(scheduler_stats)
            self._counts["running"] = scheduler_stats.num_running_reqs
            self._counts["waiting"] = scheduler_stats.num_waiting_reqs
            self._counts["kv_pages_held"] = round(scheduler_stats.kv_cache_usage * self._counts["kv_pages"])
            drafts = scheduler_stats.spec_decoding_stats
            if drafts:
                for name, count in (("drafted", drafts.num_draft_tokens), ("accepted", drafts.num_accepted_tokens)):
                    self._counts[name] = self._counts.get(name, 0) + int(count)
        # vLLM 0.35 counts pre-emptions in the scheduler's stats, and 0.32 in the iteration's.
        source = scheduler_stats if hasattr(scheduler_stats, "num_preempted_reqs") else iteration_stats
        self._counts["preemptions"] += getattr(source, "num_preempted_reqs", 0)

    def _time_step(self, stats: Any) -> None:
        started_at = self._steps.started_at
        self._steps.started_at = time.monotonic()
        if stats.num_running_reqs or self._counts["running"] or self._counts["queued"]:
            fullness = 1.0 if stats.num_waiting_reqs else stats.num_running_reqs / self._max_running
            fullness = max(fullness, stats.kv_cache_usage)
            self._steps.load_estimator.add(self._steps.started_at - started_at, fullness, self._counts["queued"] > 0)
