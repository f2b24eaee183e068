"""The calls that a model's requests have yet to make or finish, by stage."""

from collections.abc import Iterator
from contextlib import contextmanager

# This fraction of a pending call only wakes a stage. With a whole call, the autoscaler would count every running
# request as queued there.
WAKE_ONLY = 0.01


class PendingCalls:
    """With it, the autoscaler starts a request's later stages while the request still waits for its first."""

    def __init__(self) -> None:
        self._requests: dict[object, dict[str, float]] = {}

    @contextmanager
    def expect(self, **calls: float) -> Iterator[None]:
        request = object()
        self._requests[request] = calls
        try:
            yield
        finally:
            del self._requests[request]

    def count(self, stage: str) -> float:
        return sum(calls.get(stage, 0) for calls in self._requests.values())
