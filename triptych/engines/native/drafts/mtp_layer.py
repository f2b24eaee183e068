"""Drafts from a multi-token prediction (MTP) head that is a decoder layer, with keys and values of its own.

The runner puts every step's tokens through the head right after sampling, without waiting for the host. So steps can
still overlap. This class says when the head should also guess, and when its guesses are worth running.
"""

from torch import Tensor

from triptych.engines.native.drafts.drafter import PROBE_EVERY, AcceptanceRates
from triptych.engines.native.request import Request
from triptych.engines.native.sampler import Sampled

# Steps with drafts cannot overlap, and each draft token writes one more recurrent state. So a loaded GPU has none.
_MAX_GPU_REQUESTS = 16
_MIN_CHANCE = 0.3


class MtpLayerDrafter:
    taps: tuple[int, ...] = ()

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._rates = AcceptanceRates()
        self._steps = 0
        self._guesses: dict[Request, tuple[int, int]] = {}  # each token, after its index in the sequence

    def pays(self, num_requests: int, min_chance: float) -> bool:
        return self._has_room(num_requests) and self._rates.chance("next", 0.7) > max(min_chance, _MIN_CHANCE)

    def should_guess(self, num_requests: int, min_chance: float) -> bool:
        """Call this once for each step."""
        self._steps += 1
        probes = self._has_room(num_requests) and self._steps % PROBE_EVERY == 0
        return probes or self.pays(num_requests, min_chance)

    def record(self, last_rows: dict[Request, int], guesses: Sampled | None) -> None:
        """Scores the last step's guesses, and keeps this one's. `last_rows` has the row of each request's new token."""
        for request, (index, token) in self._guesses.items():
            if index < len(request.tokens):
                self._rates.record("next", request.tokens[index] == token)
        self._guesses = {}
        if guesses:
            tokens, _ = guesses.collect()
            self._guesses = {request: (len(request.tokens), tokens[row]) for request, row in last_rows.items()}

    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], min_chance: float) -> list[list[int]]:
        pays = self.pays(len(requests), min_chance)
        return [[self._guesses[request][1]] if pays and request in self._guesses else [] for request in requests]

    def _has_room(self, num_requests: int) -> bool:
        return not self._on_gpu or num_requests <= _MAX_GPU_REQUESTS
