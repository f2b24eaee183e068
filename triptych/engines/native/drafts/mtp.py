"""Drafts from the network's own multi-token prediction (MTP) head."""

import torch
from torch import Tensor

from triptych.engines.native.drafts.drafter import PROBE_EVERY, AcceptanceRates
from triptych.engines.native.request import Request
from triptych.models.network import Network
from triptych.runtime.devices.transfer import upload


class MtpDrafter:
    taps: tuple[int, ...] = ()

    def __init__(self, network: Network) -> None:
        self._network = network
        self._rates = AcceptanceRates()
        self._steps = 0
        self._guesses: list[tuple[Request, int, int]] = []  # each with its index in the sequence, and its token

    @torch.inference_mode()
    def propose(self, requests: list[Request], hidden: Tensor, rows: list[int], min_chance: float) -> list[list[int]]:
        for request, index, token in self._guesses:
            if index < len(request.tokens):
                self._rates.record("next", request.tokens[index] == token)
        self._guesses = []
        self._steps += 1
        pays = self._rates.chance("next", 0.7) > max(min_chance, 0.3)
        if pays or self._steps % PROBE_EVERY == 0:
            states = hidden[upload(rows, hidden.device), : self._network.config.hidden_size]
            logits = self._network.predict_next(states, upload([r.tokens[-1] for r in requests], hidden.device))
            tokens = logits.argmax(-1).tolist()
            self._guesses = [(r, len(r.tokens), token) for r, token in zip(requests, tokens, strict=True)]
        return [[token] for _, _, token in self._guesses] if pays else [[] for _ in requests]
