"""When each token was spoken, from where the decoder's cross-attention looks as it reads that token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych.transcription.whisper.config import WhisperConfig

_MEDIAN_WIDTH = 7


def alignment_heads(config: WhisperConfig, generation: dict[str, Any]) -> dict[int, list[int]]:
    """By layer, the heads that follow the speech. Where a checkpoint names none, all the later layers' stand in."""
    stack = config.decoder
    heads: dict[int, list[int]] = {}
    for layer, head in generation.get("alignment_heads") or ():
        # A distilled model may still name its teacher's layers.
        if layer < stack.layers and head < stack.heads:
            heads.setdefault(layer, []).append(head)
    return heads or {layer: list(range(stack.heads)) for layer in range(stack.layers // 2, stack.layers)}


class Alignment:
    """A hook for one pass over one window's tokens. It leaves out their prefix, and the embeddings of padding."""

    def __init__(self, heads: dict[int, list[int]], prefix_tokens: int, embeddings: int) -> None:
        self._heads = heads
        self._prefix_tokens = prefix_tokens
        self._embeddings = max(embeddings, 1)
        self._scores: list[Tensor] = []

    def __call__(self, layer: int, queries: Tensor, keys: Tensor) -> None:
        for head in self._heads.get(layer, ()):
            similarity = queries[0, head, self._prefix_tokens :].float() @ keys[0, head].float().T
            weights = (similarity * queries.shape[-1] ** -0.5).softmax(1)[:, : self._embeddings]
            deviation, mean = torch.std_mean(weights, 0, correction=0)
            self._scores.append(_median_filter(((weights - mean) / deviation).nan_to_num(0, 0, 0)))

    def token_ends(self) -> list[int]:
        """In embeddings. While the decoder reads a token, it already looks at the sound of the next."""
        return monotonic_path(torch.stack(self._scores).mean(0).cpu().double().numpy())


def monotonic_path(scores: np.ndarray) -> list[int]:
    """Dynamic time warping: the column at which the best path from the first cell to the last enters each row."""
    totals = np.empty_like(scores)
    totals[0] = scores[0].cumsum()
    for row in range(1, len(scores)):
        above = totals[row - 1]
        entering = np.maximum(above, np.r_[-np.inf, above[:-1]])
        # A path enters the row at some column, and then collects every score up to the current one.
        collected = scores[row].cumsum()
        totals[row] = collected + np.maximum.accumulate(entering - collected + scores[row])

    entries = [0] * len(scores)
    column = scores.shape[1] - 1
    for row in range(len(scores) - 1, 0, -1):
        while column and totals[row, column - 1] >= totals[row - 1, column - 1 : column + 1].max():
            column -= 1
        entries[row] = column
        if column and totals[row - 1, column - 1] > totals[row - 1, column]:
            column -= 1
    return entries


def _median_filter(rows: Tensor) -> Tensor:
    margin = _MEDIAN_WIDTH // 2
    if rows.shape[1] <= margin:
        return rows
    return functional.pad(rows, (margin, margin), "reflect").unfold(1, _MEDIAN_WIDTH, 1).median(2).values
