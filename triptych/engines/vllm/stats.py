"""What vLLM's scheduler reports after each step."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase


class StepStats(StatLoggerBase):
    """Writes into `counts`."""

    def __init__(self, vllm_config: Any, engine_index: int = 0, *, counts: dict[str, int]) -> None:
        self._cache, self._counts = vllm_config.cache_config, counts
        counts |= {"running": 0, "waiting": 0, "preemptions": 0, "kv_pages": 0, "kv_pages_held": 0}

    def log_engine_initialized(self) -> None:
        self._counts["kv_pages"] = self._cache.num_gpu_blocks

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, mm_cache_stats: Any = None, engine_idx: int = 0
    ) -> None:
        if scheduler_stats:
            self._counts["running"] = scheduler_stats.num_running_reqs
            self._counts["waiting"] = scheduler_stats.num_waiting_reqs
            self._counts["kv_pages_held"] = round(scheduler_stats.kv_cache_usage * self._counts["kv_pages"])
            if drafts := scheduler_stats.spec_decoding_stats:
                for name, count in (("drafted", drafts.num_draft_tokens), ("accepted", drafts.num_accepted_tokens)):
                    self._counts[name] = self._counts.get(name, 0) + int(count)
        # vLLM 0.35 counts these in the first, and 0.32 in the second.
        source = scheduler_stats if hasattr(scheduler_stats, "num_preempted_reqs") else iteration_stats
        self._counts["preemptions"] += getattr(source, "num_preempted_reqs", 0)
