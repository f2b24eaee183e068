"""One request's progress through the engine."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher

from triptych.engines.native.block_manager import BLOCK_SIZE
from triptych.types import Embeddings, FinishReason, Prompt, SamplingParams, TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class StateSlots:
    """Where a running request's recurrent states are. A state is known by the number of tokens before it."""

    own: int  # A step can always leave its last state here.
    source: int  # This has the state at `num_computed`.
    snapshot_points: list[int]
    targets: dict[int, int] = field(default_factory=dict)  # the slot for each state that the scheduled step writes
    answer_snapshot: bytes = b""  # the hash of the latest snapshot after the prompt


class Request:
    def __init__(
        self,
        prompt: Prompt,
        embeddings: Sequence[Embeddings],
        sampling: SamplingParams,
        matcher: LLMatcher | None = None,
    ) -> None:
        self.prompt = prompt
        self.embeddings = embeddings
        self.sampling = sampling
        self.matcher = matcher
        self.background = sampling.background
        self.arrival = 0  # The scheduler numbers its requests in order of arrival.
        self.prompt_length = len(prompt.token_ids)
        # The last few tokens may be placeholders `~row`, for the tokens that rows of the running steps will sample.
        self.tokens = list(prompt.token_ids)
        self.num_placeholders = 0
        self.num_discarded = 0  # placeholders that turned out to follow its stop token
        self.output_counts: Counter[int] = Counter()
        self.draft: list[int] = []  # guesses at the tokens after `tokens`
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.block_table: list[int] = []  # It is empty unless the request is running.
        self._packed_table: tuple[list[int], np.ndarray] = self.block_table, np.empty(0, np.int64)
        self.state: StateSlots | None = None  # It is set while the request runs on a network with recurrent layers.
        # If this is set, the prompt's keys and values from this token on are copied to `exported`.
        self.export_from: int | None = None
        self.exported: Tensor | None = None
        self.num_computed = 0  # tokens whose keys and values are in the KV cache
        self.cached_tokens: int | None = None  # tokens found in the prefix cache at the first admission
        # With M-RoPE, the output continues from the prompt's largest position, on every axis.
        self.position_delta = 0 if prompt.positions is None else int(prompt.positions.max()) + 1 - self.prompt_length
        self._block_hashes: list[bytes] = []
        self._media_keys: dict[int, bytes] = {}  # by block
        for span in prompt.media:
            for block in np.unique(span.indices // BLOCK_SIZE).tolist():
                self._media_keys[block] = self._media_keys.get(block, b"") + span.key.encode()
        for token in sampling.resume_tokens:
            self.append(token)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_last_token(self) -> bool:
        """Whether the host must see each step's result before it can launch the next."""
        counts_output = self.sampling.presence_penalty or self.sampling.frequency_penalty
        return bool(counts_output or self.matcher or self.export_from is not None)

    @cached_property
    def seen_tokens(self) -> np.ndarray:
        """The tokens so far, for the repetition penalty. A token can be listed twice."""
        return np.unique(self.tokens)

    def block_array(self) -> np.ndarray:
        """`block_table` as an array, which is kept between steps. A table only grows, or is replaced by another."""
        table, packed = self._packed_table
        if table is not self.block_table or len(packed) != len(table):
            packed = np.array(self.block_table, np.int64)
            self._packed_table = self.block_table, packed
        return packed

    def chunk_end(self, wanted: int) -> int:
        """Moves a chunk's end out of any bidirectional span, which must run in one step however long it is."""
        return next((span.stop for span in self.prompt.bidirectional_spans if span.start < wanted < span.stop), wanted)

    def append(self, token: int) -> None:
        if self.sampling.repetition_penalty != 1 and token not in self.output_counts:
            self.seen_tokens = np.concatenate((self.seen_tokens, (token,)))
        self.tokens.append(token)
        self.output_counts[token] += 1
        # A matcher that has failed stays failed, and the engine reports that in place of the last chunk.
        if token in self.sampling.stop_token_ids or (self.matcher and not self.matcher.consume_token(token)):
            self.finish_reason = "stop"
        elif self.num_generated >= self.sampling.max_tokens:
            self.finish_reason = "length"

    def block_hash(self, block: int) -> bytes:
        """Hashes a full block with all that precedes it. All images have the same token ids, so their keys count."""
        for index in range(len(self._block_hashes), block + 1):
            parent = self._block_hashes[-1] if index else bytes(32)
            tokens = array("q", self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            extra = self._media_keys.get(index, b"") + self._position_bytes(index)
            self._block_hashes.append(hashlib.sha256(parent + tokens + extra).digest())
        return self._block_hashes[block]

    def _position_bytes(self, block: int) -> bytes:
        """Positions are hashed too: after a long video, an answer's differ from those it gets in the next prompt."""
        given = self.prompt.positions
        if given is None:
            return b""
        indices = np.arange(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
        in_prompt = given[:, indices.clip(max=self.prompt_length - 1)]
        positions = np.where(indices < self.prompt_length, in_prompt, indices + self.position_delta)
        return b"" if (positions == indices).all() else positions.tobytes()
