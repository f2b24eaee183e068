"""Samples tokens from logits, for a whole batch.

A sample's random number is a hash of the request's seed and the token's index in the output. So it does not depend on
the batch, on pre-emption or on the replica, and there is no generator state to keep.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.penalties import Penalties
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


class Sampler:
    """Holds a batch's settings on the device of its `logits`, for one step or for several in a row.

    Several steps take no draft, and no request that `needs_last_token`.
    """

    def __init__(self, rows: list[Row], logits: Tensor, previous_tokens: Tensor | None, num_steps: int = 1) -> None:
        device = logits.device
        self._requests = [row.request for row in rows]
        self._penalties = Penalties(rows, logits.shape[1], device, previous_tokens)
        random_rows = [i for i, each in enumerate(self._requests) if each.sampling.temperature >= MIN_TEMPERATURE]
        self._random_groups = []
        # Only rows with top_k or top_p pay for a sort.
        for truncated in (False, True):
            if members := [i for i in random_rows if _is_truncated(self._requests[i]) == truncated]:
                self._random_groups.append(_RandomGroup(rows, members, truncated, logits, num_steps))
        top_counts = {
            i: count for i, each in enumerate(self._requests) if (count := each.sampling.logprobs) is not None
        }
        self._logprob_rows = list(top_counts)
        self._logprob_index = upload(self._logprob_rows, device) if top_counts else None
        self._top_count = max(top_counts.values(), default=0)
        # Each step has its tokens, and then the three tensors of `Sampled`'s logprobs if any row wants them.
        self._steps: list[tuple[Tensor, ...]] = []

    def sample(self, logits: Tensor) -> Tensor:
        """Returns the next step's tokens. `logits` is [rows, vocabulary], and may be overwritten."""
        logits = logits.float()
        if self._steps:
            self._penalties.add_tokens(self._steps[-1][0])
        else:
            _apply_grammars(logits, self._requests)
        index = self._logprob_index
        logprobs = None if index is None else logits[index].log_softmax(-1)
        self._penalties.apply(logits)
        # On a CPU, NumPy's argmax is faster.
        tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
        for group in self._random_groups:
            group.sample_into(tokens, logits, len(self._steps))
        if logprobs is None:
            self._steps.append((tokens,))
        else:
            self._steps.append((tokens, logprobs.gather(1, tokens[index, None])[:, 0], *logprobs.topk(self._top_count)))
        return tokens

    def results(self, counts: np.ndarray | None = None) -> Sampled:
        """After several steps, `counts` says how many of them each row keeps. The result has them row by row."""
        if counts is None:
            tokens, *logprobs = self._steps[0]
            return Sampled(tokens, tuple(self._logprob_rows), tuple(logprobs))
        all_tokens, *all_logprobs = (torch.stack(each, dim=1).flatten(0, 1) for each in zip(*self._steps, strict=True))
        is_kept = np.arange(len(self._steps)) < counts[:, None]
        tokens = all_tokens[upload(np.flatnonzero(is_kept), all_tokens.device)]
        if not all_logprobs:
            return Sampled(tokens)
        has_logprobs = is_kept[self._logprob_rows]
        places = (is_kept.cumsum().reshape(is_kept.shape) - 1)[self._logprob_rows][has_logprobs]
        index = upload(np.flatnonzero(has_logprobs), tokens.device)
        return Sampled(tokens, tuple(places.tolist()), tuple(each[index] for each in all_logprobs))


def sample(logits: Tensor, rows: list[Row], previous_tokens: Tensor | None = None) -> Sampled:
    """Samples one step. A request with a grammar has no draft."""
    sampler = Sampler(rows, logits, previous_tokens)
    sampler.sample(logits)
    return sampler.results()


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


def _is_truncated(request: Request) -> bool:
    return request.sampling.top_k > 0 or request.sampling.top_p < 1


class _RandomGroup:
    """Those `members` of `rows` that sample at a temperature. Either all or none of them have top_k or top_p."""

    def __init__(self, rows: list[Row], members: list[int], truncated: bool, logits: Tensor, num_steps: int) -> None:
        vocab_size = logits.shape[1]
        settings = [
            (
                request.sampling.temperature,
                min(request.sampling.top_k or vocab_size, vocab_size),
                request.sampling.top_p,
                request.sampling.min_p,
                *(_uniform(request, num_drafted + step) for step in range(num_steps)),
            )
            for request, num_drafted in (rows[i] for i in members)
        ]
        self._index = upload(members, logits.device)
        self._settings = upload(settings, logits.device, np.float32).split(1, dim=1)
        self._truncated = truncated
        self._has_min_p = any(rows[i].request.sampling.min_p for i in members)

    def sample_into(self, tokens: Tensor, logits: Tensor, step: int) -> None:
        """`tokens` has every row's likeliest token."""
        index = self._index
        sampled = self._sample(logits[index], step)
        # A GPU's parallel sum can round so that a forbidden token gets a sliver of the mass.
        tokens[index] = sampled.where(logits[index, sampled].isfinite(), tokens[index])

    def _sample(self, logits: Tensor, step: int) -> Tensor:
        temperature, top_k, top_p, min_p, *uniforms = self._settings
        if self._truncated:
            logits, order = logits.sort(dim=-1, descending=True, stable=True)
        probabilities = (logits / temperature).softmax(-1)
        # As in vLLM, min_p comes before top_k and top_p.
        if self._has_min_p:
            probabilities.masked_fill_(probabilities < min_p * probabilities.amax(-1, keepdim=True), 0)
        cumulative = probabilities.cumsum(-1)
        # Keep the best top_k, and of those the fewest that reach top_p of their mass.
        mass = cumulative.gather(1, top_k.long() - 1)
        last = torch.searchsorted(cumulative, mass * top_p).clamp_(max=logits.shape[1] - 1)
        index = torch.searchsorted(cumulative, cumulative.gather(1, last) * uniforms[step], right=True).minimum(last)
        return (order.gather(1, index) if self._truncated else index).squeeze(1)


def _uniform(request: Request, tokens_ahead: int) -> float:
    output_index = request.num_generated + tokens_ahead
    digest = hashlib.blake2b(f"{request.sampling.seed}:{output_index}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
