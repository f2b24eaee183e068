"""What a drafter is, and how it keeps score."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

from triptych.engines.native.request import Request


class Drafter(Protocol):
    taps: tuple[int, ...]
    """The layers whose inputs it reads. They come as further columns of `hidden`."""

    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], floor: float) -> list[list[int]]:
        """For each request, the tokens that may follow. `hidden[rows]` are the states that chose their last tokens.

        A token is worth its cost only if its chance of being accepted is above `floor`.
        """


class Odds:
    """How often guesses of each kind have been right lately."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self._tallies.get(kind, (0, 0))
        return (right + 2 * prior) / (tried + 2)

    def note(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self._tallies.get(kind, (0, 0))
        self._tallies[kind] = right * 0.97 + was_right, tried * 0.97 + 1
