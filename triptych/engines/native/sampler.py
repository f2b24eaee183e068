"""Logits to tokens, for a whole batch.

A draw is a hash of the request's seed and the token's place in the output. So it does not depend on the batch, on
pre-emption or on the replica, and there is no generator state to keep.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import upload
from triptych.engines.native.request import Request

# Below this, dividing by the temperature can overflow.
_GREEDY = 1e-5


def sample(logits: Tensor, requests: list[Request]) -> Tensor:
    """`logits` is [requests, vocabulary], and may be overwritten."""
    logits = logits.float()
    _penalise(logits, requests)
    tokens = logits.argmax(-1)
    # Only rows with top_k or top_p pay for a sort.
    for truncated in (False, True):
        rows = [
            row
            for row, r in enumerate(requests)
            if r.sampling.temperature >= _GREEDY and (r.sampling.top_k > 0 or r.sampling.top_p < 1) == truncated
        ]
        if rows:
            index = upload(rows, logits.device)
            tokens[index] = _draw(logits[index], [requests[row] for row in rows], truncated)
    return tokens


def _penalise(logits: Tensor, requests: list[Request]) -> None:
    """Repetition scales the tokens of prompt and output; presence and frequency shift those of the output."""
    scaled: list[tuple[np.ndarray, np.ndarray]] = []
    shifted: list[tuple[np.ndarray, np.ndarray]] = []
    for row, request in enumerate(requests):
        s, counts, base = request.sampling, request.output_counts, row * logits.shape[1]
        if s.repetition_penalty != 1:
            seen = np.concatenate((request.prompt_vocabulary, np.fromiter(counts, np.int64)))
            scaled.append((base + seen, np.full(len(seen), s.repetition_penalty)))
        if s.presence_penalty or s.frequency_penalty:
            amounts = s.presence_penalty + s.frequency_penalty * np.fromiter(counts.values(), float)
            shifted.append((base + np.fromiter(counts, np.int64), -amounts))
        if s.logit_bias:
            shifted.append((base + np.fromiter(s.logit_bias, np.int64), np.fromiter(s.logit_bias.values(), float)))
    flat = logits.view(-1)
    if scaled:
        index, factor = _joined(scaled, logits.device)
        values = flat[index]
        flat[index] = torch.where(values > 0, values / factor, values * factor)
    if shifted:
        flat.index_add_(0, *_joined(shifted, logits.device))


def _joined(pairs: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> tuple[Tensor, Tensor]:
    index, values = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    return upload(index, device), upload(values, device, np.float32)


def _draw(logits: Tensor, requests: list[Request], truncated: bool) -> Tensor:
    vocabulary = logits.shape[1]
    settings = [
        (r.sampling.temperature, min(r.sampling.top_k or vocabulary, vocabulary), r.sampling.top_p, _uniform(r))
        for r in requests
    ]
    temperature, top_k, top_p, uniform = upload(settings, logits.device, np.float32).split(1, dim=1)
    if truncated:
        logits, order = logits.sort(dim=-1, descending=True, stable=True)
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    # Keep the best top_k, and of those the fewest that reach top_p of their mass.
    mass = cumulative.gather(1, top_k.long() - 1)
    last = torch.searchsorted(cumulative, mass * top_p).clamp_(max=vocabulary - 1)
    chosen = torch.searchsorted(cumulative, cumulative.gather(1, last) * uniform, right=True).minimum(last)
    return (order.gather(1, chosen) if truncated else chosen).squeeze(1)


def _uniform(request: Request) -> float:
    digest = hashlib.blake2b(f"{request.sampling.seed}:{request.generated}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
