"""The drafters' protocol, and their record of how often guesses are accepted."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

from triptych.engines.native.request import Request

# An MTP head costs a matmul with the whole vocabulary. While it does not pay, it runs this rarely, to update its rate.
PROBE_EVERY = 16


class Drafter(Protocol):
    taps: tuple[int, ...]
    """The layers whose inputs the drafter reads (vLLM's auxiliary hidden states). They are more columns of `hidden`."""

    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], min_chance: float) -> list[list[int]]:
        """Returns each request's draft. `hidden[rows]` are the states from which their last tokens were sampled.

        A token is worth its cost only if its chance of being accepted is above `min_chance`.
        """


class AcceptanceRates:
    """A moving average of how often guesses of each kind have been right."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self._tallies.get(kind, (0, 0))
        return (right + 2 * prior) / (tried + 2)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self._tallies.get(kind, (0, 0))
        self._tallies[kind] = right * 0.97 + was_right, tried * 0.97 + 1
