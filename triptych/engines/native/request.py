"""One request's progress through the engine."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher

from triptych.engines.native.block_manager import PAGE
from triptych.types import Embeddings, FinishReason, Prompt, SamplingParams, TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor


class Request:
    def __init__(
        self,
        prompt: Prompt,
        embeddings: Sequence[Embeddings],
        sampling: SamplingParams,
        matcher: LLMatcher | None = None,
    ) -> None:
        self.prompt, self.embeddings, self.sampling, self.matcher = prompt, embeddings, sampling, matcher
        self.background = sampling.background
        self.arrival = 0  # its place in the order in which the scheduler got its requests
        self.prompt_length = len(prompt.token_ids)
        # The last may be negative: `~row` stands for what that row of a step is still choosing.
        self.tokens = list(prompt.token_ids)
        self.output_counts: Counter[int] = Counter()
        self.draft: list[int] = []  # guesses at the tokens after `tokens`
        self.scores: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.pages: list[int] = []
        # The prompt's keys and values are copied out from this token on.
        self.export_from: int | None = None
        self.exported: Tensor | None = None
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.cached_tokens: int | None = None  # set at the first admission
        # Output goes on from the prompt's largest position, on every axis.
        self.delta = 0 if prompt.positions is None else int(prompt.positions.max()) + 1 - self.prompt_length
        self._digests: list[bytes] = []
        self._media_in_page: dict[int, bytes] = {}
        for span in prompt.media:
            for page in np.unique(span.indices // PAGE).tolist():
                self._media_in_page[page] = self._media_in_page.get(page, b"") + span.key.encode()
        for token in sampling.resume_tokens:
            self.append(token)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def looks_back(self) -> bool:
        """Whether the host must see each step's result before it can launch the next."""
        counts = self.sampling.presence_penalty or self.sampling.frequency_penalty
        return bool(counts or self.matcher or self.export_from is not None)

    @cached_property
    def vocabulary(self) -> np.ndarray:
        """For the repetition penalty, each token so far, once or twice."""
        return np.unique(self.tokens)

    def chunk_end(self, wanted: int) -> int:
        """Tokens that see each other must run in one step, however many they are."""
        return next((span.stop for span in self.prompt.bidirectional_spans if span.start < wanted < span.stop), wanted)

    def append(self, token: int) -> None:
        if self.sampling.repetition_penalty != 1 and token not in self.output_counts:
            self.vocabulary = np.append(self.vocabulary, token)
        self.tokens.append(token)
        self.output_counts[token] += 1
        # A matcher that has failed stays so, and the engine reports that in place of the last chunk.
        if token in self.sampling.stop_token_ids or (self.matcher and not self.matcher.consume_token(token)):
            self.finish_reason = "stop"
        elif self.generated >= self.sampling.max_tokens:
            self.finish_reason = "length"

    def digest(self, page: int) -> bytes:
        """Names a full page by all that comes up to its end. Placeholder ids are alike, so media count by key."""
        for index in range(len(self._digests), page + 1):
            before = self._digests[-1] if index else bytes(32)
            tokens = array("q", self.tokens[index * PAGE : (index + 1) * PAGE]).tobytes()
            beside = self._media_in_page.get(index, b"") + self._positions(index)
            self._digests.append(hashlib.sha256(before + tokens + beside).digest())
        return self._digests[page]

    def _positions(self, page: int) -> bytes:
        """After a long video, an answer has other positions than it gets as part of the next prompt."""
        indices = np.arange(page * PAGE, (page + 1) * PAGE)
        if (given := self.prompt.positions) is None:
            return b""
        inside = given[:, indices.clip(max=self.prompt_length - 1)]
        positions = np.where(indices < self.prompt_length, inside, indices + self.delta)
        return b"" if (positions == indices).all() else positions.tobytes()
