"""Samples tokens from logits, for a whole batch.

A sample's random number is a hash of the request's seed and the token's index in the output. So it does not depend on
the batch, on pre-emption or on the replica, and there is no generator state to keep.
"""

import hashlib
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import fill_placeholders
from triptych.engines.native.request import Request
from triptych.engines.protocol import MIN_TEMPERATURE
from triptych.runtime.devices.transfer import upload
from triptych.types import TokenLogprobs


class Row(NamedTuple):
    """A row of logits. It samples the token after the request's tokens and the first `num_drafted` of its draft."""

    request: Request
    num_drafted: int = 0


class Sampled:
    """Results that a GPU may still be computing.

    For the `logprob_rows`, `logprobs` holds three tensors: the token's logprob, the top logprobs, and their ids.
    """

    def __init__(self, tokens: Tensor, logprob_rows: tuple[int, ...] = (), logprobs: tuple[Tensor, ...] = ()) -> None:
        self.tokens = tokens
        # An MTP layer's guess at the token after each of these, if it was asked for any.
        self.guesses: Sampled | None = None
        self._logprob_rows = logprob_rows
        # The copies are queued now, or they would wait for the next step too.
        self._copies = [each.to("cpu", non_blocking=each.is_cuda) for each in (tokens, *logprobs)]
        self._copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def collect(self) -> tuple[list[int], dict[int, TokenLogprobs]]:
        if self._copied:
            self._copied.synchronize()
        tokens, *columns = (each.tolist() for each in self._copies)
        logprobs = {
            row: TokenLogprobs(logprob, list(zip(top_ids, top_values, strict=True)))
            for row, logprob, top_values, top_ids in zip(self._logprob_rows, *columns, strict=True)
        }
        return tokens, logprobs


def sample(logits: Tensor, rows: list[Row], previous_tokens: Tensor | None = None) -> Sampled:
    """`logits` is [rows, vocabulary], and may be overwritten. A request with a grammar has no draft."""
    logits = logits.float()
    _apply_grammars(logits, [row.request for row in rows])
    top_counts = {i: count for i, row in enumerate(rows) if (count := row.request.sampling.logprobs) is not None}
    if not top_counts:
        return Sampled(_sample_tokens(logits, rows, previous_tokens))
    index = upload(list(top_counts), logits.device)
    logprobs = logits[index].log_softmax(-1)
    tokens = _sample_tokens(logits, rows, previous_tokens)
    best = logprobs.topk(max(top_counts.values()))
    return Sampled(tokens, tuple(top_counts), (logprobs.gather(1, tokens[index, None])[:, 0], *best))


def _apply_grammars(logits: Tensor, requests: list[Request]) -> None:
    masks = {
        row: np.frombuffer(request.matcher.compute_bitmask(), np.uint8)
        for row, request in enumerate(requests)
        if request.matcher
    }
    if masks:
        index = upload(list(masks), logits.device)
        packed = upload(list(masks.values()), logits.device, np.uint8)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[index] = logits[index].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _sample_tokens(logits: Tensor, rows: list[Row], previous_tokens: Tensor | None) -> Tensor:
    _apply_penalties(logits, rows, previous_tokens)
    # On a CPU, NumPy's argmax is faster.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    # Only rows with top_k or top_p pay for a sort.
    for truncated in (False, True):
        random_rows = [
            i
            for i, (request, _) in enumerate(rows)
            if request.sampling.temperature >= MIN_TEMPERATURE
            and (request.sampling.top_k > 0 or request.sampling.top_p < 1) == truncated
        ]
        if random_rows:
            index = upload(random_rows, logits.device)
            sampled = _sample_randomly(logits[index], [rows[i] for i in random_rows], truncated)
            # A GPU's parallel sum can round so that a forbidden token gets a sliver of the mass.
            tokens[index] = sampled.where(logits[index, sampled].isfinite(), tokens[index])
    return tokens


def _apply_penalties(logits: Tensor, rows: list[Row], previous_tokens: Tensor | None) -> None:
    """Applies, in vLLM's order: logit bias, repetition (prompt and output), presence and frequency (output only)."""
    biases: list[tuple[np.ndarray, np.ndarray]] = []
    penalties: list[tuple[np.ndarray, np.ndarray]] = []
    for i, (request, num_drafted) in enumerate(rows):
        sampling = request.sampling
        drafted = request.draft[:num_drafted]
        base = i * logits.shape[1]
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = request.output_counts + Counter(drafted) if drafted else request.output_counts
            amounts = sampling.presence_penalty + sampling.frequency_penalty * np.fromiter(counts.values(), float)
            penalties.append((base + np.fromiter(counts, np.int64), -amounts))
        if sampling.logit_bias:
            biases.append(
                (base + np.fromiter(sampling.logit_bias, np.int64), np.fromiter(sampling.logit_bias.values(), float))
            )
    flat = logits.view(-1)
    if biases:
        flat.index_add_(0, *_upload_pairs(biases, logits.device))
    _apply_repetition_penalty(logits, rows, previous_tokens)
    if penalties:
        flat.index_add_(0, *_upload_pairs(penalties, logits.device))


def _apply_repetition_penalty(logits: Tensor, rows: list[Row], previous_tokens: Tensor | None) -> None:
    penalised = [(i, row) for i, row in enumerate(rows) if row.request.sampling.repetition_penalty != 1]
    if not penalised:
        return
    seen = [row.request.seen_tokens for _, row in penalised]
    # The last token may be a placeholder, which is not among the seen tokens yet.
    latest = [(request.tokens[-1], *request.draft[:num_drafted]) for _, (request, num_drafted) in penalised]
    tokens = np.concatenate([*seen, np.fromiter(chain.from_iterable(latest), np.int64)])
    # Each token's row and factor are repeated on the device, because a batch of pages has seen 100,000 tokens.
    device = logits.device
    counts = upload([*map(len, seen), *map(len, latest)], device)
    owner = torch.repeat_interleave(counts, output_size=len(tokens)) % len(penalised)
    row = upload([i for i, _ in penalised], device)[owner]
    factor = upload([each.request.sampling.repetition_penalty for _, each in penalised], device, np.float32)[owner]
    token = fill_placeholders(upload(tokens, device), previous_tokens)
    values = logits[row, token]
    logits[row, token] = torch.where(values > 0, values / factor, values * factor)


def _upload_pairs(pairs: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> tuple[Tensor, Tensor]:
    index, values = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    return upload(index, device), upload(values, device, np.float32)


def _sample_randomly(logits: Tensor, rows: list[Row], truncated: bool) -> Tensor:
    vocab_size = logits.shape[1]
    settings = [
        (
            request.sampling.temperature,
            min(request.sampling.top_k or vocab_size, vocab_size),
            request.sampling.top_p,
            request.sampling.min_p,
            _uniform(request, num_drafted),
        )
        for request, num_drafted in rows
    ]
    temperature, top_k, top_p, min_p, uniform = upload(settings, logits.device, np.float32).split(1, dim=1)
    if truncated:
        logits, order = logits.sort(dim=-1, descending=True, stable=True)
    probabilities = (logits / temperature).softmax(-1)
    # As in vLLM, min_p comes before top_k and top_p.
    if any(request.sampling.min_p for request, _ in rows):
        probabilities.masked_fill_(probabilities < min_p * probabilities.amax(-1, keepdim=True), 0)
    cumulative = probabilities.cumsum(-1)
    # Keep the best top_k, and of those the fewest that reach top_p of their mass.
    mass = cumulative.gather(1, top_k.long() - 1)
    last = torch.searchsorted(cumulative, mass * top_p).clamp_(max=vocab_size - 1)
    index = torch.searchsorted(cumulative, cumulative.gather(1, last) * uniform, right=True).minimum(last)
    return (order.gather(1, index) if truncated else index).squeeze(1)


def _uniform(request: Request, num_drafted: int) -> float:
    output_index = request.num_generated + num_drafted
    digest = hashlib.blake2b(f"{request.sampling.seed}:{output_index}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
