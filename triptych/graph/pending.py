"""The calls that a model's requests have yet to make or finish, by stage."""

from collections.abc import Iterator
from contextlib import contextmanager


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
