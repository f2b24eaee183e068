"""Drafts from a network's own head for the token after next."""

import torch
from torch import Tensor

from triptych.engines.native.batch import upload
from triptych.engines.native.drafts.drafter import Odds
from triptych.engines.native.request import Request
from triptych.models.network import Network

# The head costs a product with the whole vocabulary, so while it does not pay it only runs now and then, for its score.
_PROBE_EVERY = 16


class MtpDrafter:
    taps: tuple[int, ...] = ()

    def __init__(self, network: Network) -> None:
        self._network, self._odds, self._steps = network, Odds(), 0
        self._guesses: list[tuple[Request, int, int]] = []  # with the place and the token

    @torch.inference_mode()
    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], floor: float) -> list[list[int]]:
        for request, place, token in self._guesses:
            if place < len(request.tokens):
                self._odds.note("next", request.tokens[place] == token)
        self._guesses, self._steps = [], self._steps + 1
        pays = self._odds.chance("next", 0.7) > max(floor, 0.3)
        if pays or self._steps % _PROBE_EVERY == 0:
            states = hidden[upload(rows, hidden.device), : self._network.config.hidden_size]
            logits = self._network.predict_next(states, upload([r.tokens[-1] for r in requests], hidden.device))
            tokens = logits.argmax(-1).tolist()
            self._guesses = [(r, len(r.tokens), token) for r, token in zip(requests, tokens, strict=True)]
        return [[token] for _, _, token in self._guesses] if pays else [[] for _ in requests]
