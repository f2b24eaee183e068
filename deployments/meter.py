"""A replica's work, as the autoscaler, Prometheus and the log are told of it."""

import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from deployments import metrics
from deployments.report import work_ms
from deployments.request_id import log
from triptych.graph.calls import StageCall, StreamCall
from triptych.graph.client import Replies, Send

Counts = dict[str, int]
# A call's work is the mean of about this many.
_RECENT_CALLS = 200


class Meter:
    """`stats` gives the counts of each stage in the replica, which works on `threads` things at once."""

    def __init__(self, model: str, stats: Callable[[], dict[str, Counts]], threads: int = 1) -> None:
        self._model, self._stats, self._threads = model, stats, threads
        self._calls = self._begun = 0
        self._recent_work = self._recent_calls = 0.0
        self._sampled = (time.monotonic(), 0.0)
        self._published: tuple[float, dict[str, Counts]] = (time.monotonic(), {})

    async def __call__(self, send: Send, call: StageCall[Any, Any]) -> Replies:
        """As middleware, it counts and times each call."""
        start = time.monotonic()
        outcome = "done"
        awaits_first_token = isinstance(call, StreamCall) and call.precedes_first_token
        self._calls += 1
        self._begun += 1
        try:
            async with aclosing(send(call)) as replies:
                async for reply in replies:
                    if awaits_first_token:
                        metrics.record("first_token_seconds", self._model, call.stage, time.monotonic() - start)
                        awaits_first_token = False
                    yield reply
        except BaseException as error:
            outcome = type(error).__name__
            raise
        finally:
            self._calls -= 1
            seconds = time.monotonic() - start
            metrics.record("stage_seconds", self._model, call.stage, seconds)
            log(f"{call.stage}: {outcome} in {seconds * 1000:.0f} ms")

    def sample(self) -> dict[str, float]:
        """For `cluster.autoscaling`. A call that came and went since the last sample counts as one."""
        stages, (then, before), begun = self._stats().values(), self._sampled, self._begun
        self._sampled, self._begun = (time.monotonic(), sum(map(self._work, stages))), 0
        work, fading = self._sampled[1] - before, _RECENT_CALLS / (_RECENT_CALLS + begun)
        self._recent_work, self._recent_calls = self._recent_work * fading + work, self._recent_calls * fading + begun
        return {
            "load": work / max(self._sampled[0] - then, 1e-3),
            "calls": max(self._calls, min(begun, 1)),
            "queued_seconds": sum(map(self._queued, stages)),
            "call_seconds": self._recent_work / max(self._recent_calls, 1),
        }

    def publish(self) -> None:
        then, published = self._published
        now, stages = self._published = (time.monotonic(), self._stats())
        for stage, counts in stages.items():
            before = published.get(stage, {})
            values = {name: counts[name] - before.get(name, 0) for name in metrics.COUNTERS if name in counts}
            gauges = {"load": min((self._work(counts) - self._work(before)) / max(now - then, 1e-3), 1)}
            gauges |= {"queued_seconds": self._queued(counts)}
            gauges |= {"kv_use": counts["kv_pages_held"] / counts["kv_pages"]} if counts.get("kv_pages") else {}
            for name, value in (values | gauges).items():
                metrics.record(name, self._model, stage, value)

    def _work(self, counts: Counts) -> float:
        return work_ms(counts) / 1000 / self._threads

    def _queued(self, counts: Counts) -> float:
        return counts["queued_ms"] / 1000 / self._threads
