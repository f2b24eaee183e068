"""Chooses each window's next token, such that every segment lies between two timestamps, which never go back."""

from typing import Any

import torch
from torch import Tensor

from triptych.transcription.whisper.vocabulary import Vocabulary


class Sampler:
    def __init__(self, vocabulary: Vocabulary, generation: dict[str, Any], size: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._ids = torch.arange(size, device=device)
        never = [*(generation.get("suppress_tokens") or ()), vocabulary.no_timestamps]
        self._suppressed = torch.isin(self._ids, torch.tensor(never, device=device))
        latest_start = generation.get("max_initial_timestamp_index")
        self._first_token_stop = size if latest_start is None else vocabulary.first_timestamp + latest_start + 1

    def sample(
        self, logits: Tensor, outputs: list[list[int]], temperatures: list[float]
    ) -> tuple[list[int], list[float]]:
        """`logits` is [batch, vocabulary], and `outputs` has each row's tokens so far. Returns tokens and logprobs."""
        first = self._vocabulary.first_timestamp
        bounds = torch.tensor([self._allowed(output) for output in outputs], device=logits.device)
        text_start, timestamp_start, timestamp_stop = bounds[:, :, None].unbind(1)
        is_allowed_text = (self._ids >= text_start) & (self._ids < first)
        is_allowed_timestamp = (self._ids >= timestamp_start) & (self._ids < timestamp_stop)
        logits = logits.masked_fill(self._suppressed | ~(is_allowed_text | is_allowed_timestamp), -torch.inf)

        # Neighbouring timestamps share their probability, so they compete with the best word all together.
        wants_timestamp = logits[:, first:].logsumexp(1, keepdim=True) > logits[:, :first].amax(1, keepdim=True)
        logits[:, :first].masked_fill_(wants_timestamp, -torch.inf)

        scores = logits
        if any(temperatures):
            # The best score under Gumbel noise is a sample. A row at temperature 0 gets no noise.
            gumbel = -torch.empty_like(logits).exponential_().clamp_(min=1e-20).log_()
            scores = logits + gumbel * torch.tensor(temperatures, device=logits.device)[:, None]
        tokens = scores.argmax(1, keepdim=True)
        logprobs = logits.log_softmax(1).gather(1, tokens)
        return tokens.flatten().tolist(), logprobs.flatten().tolist()

    def _allowed(self, output: list[int]) -> tuple[int, int, int]:
        """The lowest token below the timestamps that may come next, and the range of the timestamps that may."""
        first = self._vocabulary.first_timestamp
        if not output:
            return first, first, self._first_token_stop
        latest = max(output)
        if output[-1] < first:
            # Inside a segment, which must end later than it began.
            return 0, latest + 1, self._size
        if len(output) == 1 or output[-2] >= first:
            # A segment has just begun, and needs text.
            return 0, first, first
        # A segment has just ended. The next may begin at the same time, or the window may end.
        return self._vocabulary.end, latest, self._size
