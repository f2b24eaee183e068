"""Logits to tokens, for a whole batch.

A draw is a hash of the request's seed and the token's place in the output. So it does not depend on the batch, on
pre-emption or on the replica, and there is no generator state to keep.
"""

import hashlib
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import filled_in, upload
from triptych.engines.native.request import Request
from triptych.types import TokenLogprobs

# Below this, dividing by the temperature can overflow.
_GREEDY = 1e-5


class Row(NamedTuple):
    """Chooses the token that follows the request's own, and `ahead` of its draft."""

    request: Request
    ahead: int = 0


class Sampled:
    """Results that a GPU may still be working on. `scores` are for the rows `scored`: chosen, best values, best ids."""

    def __init__(self, tokens: Tensor, scored: tuple[int, ...] = (), scores: tuple[Tensor, ...] = ()) -> None:
        self.tokens, self._scored = tokens, scored
        # The copies are queued now, or they would wait for the next step too.
        self._copies = [each.to("cpu", non_blocking=each.is_cuda) for each in (tokens, *scores)]
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def collect(self) -> tuple[list[int], dict[int, TokenLogprobs]]:
        if self._copied:
            self._copied.synchronize()
        tokens, *columns = (each.tolist() for each in self._copies)
        scores = zip(self._scored, *columns, strict=True)
        return tokens, {
            row: TokenLogprobs(chosen, list(zip(ids, values, strict=True))) for row, chosen, values, ids in scores
        }


def sample(logits: Tensor, rows: list[Row], chosen: Tensor | None = None) -> Sampled:
    """`logits` is [rows, vocabulary], and may be overwritten. A request with a grammar has no draft.

    `chosen` is as in `filled_in`.
    """
    logits = logits.float()
    _constrain(logits, [row.request for row in rows])
    scored = {i: count for i, row in enumerate(rows) if (count := row.request.sampling.logprobs) is not None}
    if not scored:
        return Sampled(_choose(logits, rows, chosen))
    index = upload(list(scored), logits.device)
    logprobs = logits[index].log_softmax(-1)
    tokens = _choose(logits, rows, chosen)
    best = logprobs.topk(max(scored.values()))
    return Sampled(tokens, tuple(scored), (logprobs.gather(1, tokens[index, None])[:, 0], *best))


def _constrain(logits: Tensor, requests: list[Request]) -> None:
    masks = {row: np.frombuffer(r.matcher.compute_bitmask(), np.uint8) for row, r in enumerate(requests) if r.matcher}
    if masks:
        index, packed = upload(list(masks), logits.device), upload(list(masks.values()), logits.device, np.uint8)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[index] = logits[index].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _choose(logits: Tensor, rows: list[Row], chosen: Tensor | None) -> Tensor:
    _penalise(logits, rows, chosen)
    # On a CPU, NumPy's is faster.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    # Only rows with top_k or top_p pay for a sort.
    for truncated in (False, True):
        drawing = [
            i
            for i, (r, _) in enumerate(rows)
            if r.sampling.temperature >= _GREEDY and (r.sampling.top_k > 0 or r.sampling.top_p < 1) == truncated
        ]
        if drawing:
            index = upload(drawing, logits.device)
            drawn = _draw(logits[index], [rows[i] for i in drawing], truncated)
            # A GPU's parallel sum can round so that a forbidden token gets a sliver of the mass.
            tokens[index] = drawn.where(logits[index, drawn].isfinite(), tokens[index])
    return tokens


def _penalise(logits: Tensor, rows: list[Row], chosen: Tensor | None) -> None:
    """In vLLM's order: the bias; repetition, over prompt and output; presence and frequency, over the output."""
    biased: list[tuple[np.ndarray, np.ndarray]] = []
    shifted: list[tuple[np.ndarray, np.ndarray]] = []
    for i, (request, ahead) in enumerate(rows):
        s, guessed, base = request.sampling, request.draft[:ahead], i * logits.shape[1]
        if s.presence_penalty or s.frequency_penalty:
            counts = request.output_counts + Counter(guessed) if guessed else request.output_counts
            amounts = s.presence_penalty + s.frequency_penalty * np.fromiter(counts.values(), float)
            shifted.append((base + np.fromiter(counts, np.int64), -amounts))
        if s.logit_bias:
            biased.append((base + np.fromiter(s.logit_bias, np.int64), np.fromiter(s.logit_bias.values(), float)))
    flat = logits.view(-1)
    if biased:
        flat.index_add_(0, *_joined(biased, logits.device))
    _scale_repeats(logits, rows, chosen)
    if shifted:
        flat.index_add_(0, *_joined(shifted, logits.device))


def _scale_repeats(logits: Tensor, rows: list[Row], chosen: Tensor | None) -> None:
    places: list[int] = []
    seen: list[np.ndarray | list[int]] = []
    for i, (request, ahead) in enumerate(rows):
        if request.sampling.repetition_penalty != 1:
            places.append(i)
            # A stand-in is not in the vocabulary yet.
            seen += [request.vocabulary, [request.tokens[-1], *request.draft[:ahead]]]
    if places:
        counts = np.fromiter(map(len, seen), np.int64).reshape(-1, 2).sum(1)
        factors = np.repeat([rows[i].request.sampling.repetition_penalty for i in places], counts)
        row, token = upload((np.repeat(places, counts), np.concatenate(seen)), logits.device)
        token, factor = filled_in(token, chosen), upload(factors, logits.device, np.float32)
        values = logits[row, token]
        logits[row, token] = torch.where(values > 0, values / factor, values * factor)


def _joined(pairs: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> tuple[Tensor, Tensor]:
    index, values = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    return upload(index, device), upload(values, device, np.float32)


def _draw(logits: Tensor, rows: list[Row], truncated: bool) -> Tensor:
    vocabulary = logits.shape[1]
    settings = [
        (r.sampling.temperature, min(r.sampling.top_k or vocabulary, vocabulary), r.sampling.top_p, _uniform(r, ahead))
        for r, ahead in rows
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


def _uniform(request: Request, ahead: int) -> float:
    digest = hashlib.blake2b(f"{request.sampling.seed}:{request.generated + ahead}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
