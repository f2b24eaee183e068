"""Logit biases and penalties. The order is that of vLLM: bias, repetition, and then presence and frequency."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import fill_placeholders
from triptych.engines.native.request import Request
from triptych.runtime.devices.transfer import upload

# Indices into the flattened logits, and an amount for each.
_Amounts = tuple[np.ndarray, np.ndarray]


class Penalties:
    """Each of `rows` is a request, and the number of its draft's tokens that come before the row.

    The repetition penalty looks at the prompt and the output, and the other two only at the output.
    """

    def __init__(
        self, rows: Sequence[tuple[Request, int]], vocab_size: int, device: torch.device, previous_tokens: Tensor | None
    ) -> None:
        biases: list[_Amounts] = []
        by_count: list[_Amounts] = []
        penalised = []
        for i, (request, num_drafted) in enumerate(rows):
            sampling = request.sampling
            base = i * vocab_size
            if sampling.presence_penalty or sampling.frequency_penalty:
                drafted = request.draft[:num_drafted]
                counts = request.output_counts + Counter(drafted) if drafted else request.output_counts
                amounts = sampling.presence_penalty + sampling.frequency_penalty * np.fromiter(counts.values(), float)
                by_count.append((base + np.fromiter(counts, np.int64), -amounts))
            if bias := sampling.logit_bias:
                biases.append((base + np.fromiter(bias, np.int64), np.fromiter(bias.values(), float)))
            if sampling.repetition_penalty != 1:
                penalised.append(i)
        self._biases = _upload_amounts(biases, device)
        self._by_count = _upload_amounts(by_count, device)
        self._repetition = _Repetition(rows, penalised, vocab_size, device, previous_tokens) if penalised else None

    def apply(self, logits: Tensor) -> None:
        flat = logits.view(-1)
        if self._biases:
            flat.index_add_(0, *self._biases)
        if self._repetition:
            self._repetition.apply(flat)
        if self._by_count:
            flat.index_add_(0, *self._by_count)

    def add_tokens(self, tokens: Tensor) -> None:
        """Each row has one more token. Only the repetition penalty follows that without the host."""
        if self._repetition:
            self._repetition.add_tokens(tokens)


class _Repetition:
    def __init__(
        self,
        rows: Sequence[tuple[Request, int]],
        penalised: list[int],
        vocab_size: int,
        device: torch.device,
        previous_tokens: Tensor | None,
    ) -> None:
        own_rows = [rows[i] for i in penalised]
        seen = [request.seen_tokens for request, _ in own_rows]
        # Placeholders are not among the seen tokens yet.
        latest = [
            request.tokens[len(request.tokens) - request.num_placeholders :] + request.draft[:num_drafted]
            for request, num_drafted in own_rows
        ]
        tokens = np.concatenate([*seen, np.fromiter(chain.from_iterable(latest), np.int64)])
        self._rows = upload(penalised, device)
        self._row_starts = self._rows * vocab_size
        self._row_factors = upload([request.sampling.repetition_penalty for request, _ in own_rows], device, np.float32)
        # Each token's row and factor are repeated on the device, because a batch of pages has seen 100,000 tokens.
        counts = upload([*map(len, seen), *map(len, latest)], device)
        owner = torch.repeat_interleave(counts, output_size=len(tokens)) % len(penalised)
        self._indices = self._row_starts[owner] + fill_placeholders(upload(tokens, device), previous_tokens)
        self._factors = self._row_factors[owner]

    def apply(self, flat_logits: Tensor) -> None:
        values = flat_logits[self._indices]
        flat_logits[self._indices] = torch.where(values > 0, values / self._factors, values * self._factors)

    def add_tokens(self, tokens: Tensor) -> None:
        self._indices = torch.cat((self._indices, self._row_starts + tokens[self._rows]))
        self._factors = torch.cat((self._factors, self._row_factors))


def _upload_amounts(parts: list[_Amounts], device: torch.device) -> tuple[Tensor, Tensor] | None:
    if not parts:
        return None
    indices, amounts = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return upload(indices, device), upload(amounts, device, np.float32)
