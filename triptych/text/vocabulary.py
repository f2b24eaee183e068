"""A model's tokens: which end an answer, what bytes they stand for, and which ones a grammar allows."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from triptych.errors import BadRequest


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, extra_stops: Iterable[int | None]) -> None:
        """`size` is the width of the logits. `extra_stops` are the tokens, beside EOS, that end an answer."""
        self._tokenizer = tokenizer
        self.size = size
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.eos: int | None = tokenizer.eos_token_id
        self.stop_token_ids = frozenset(
            token for token in (*extra_stops, self.eos) if token is not None and token < size
        )
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)

    def matcher(self, grammar: str) -> LLMatcher:
        """This can take a second, and releases the GIL. A faulty grammar gives a matcher in its error state."""
        return LLMatcher(self.trie, grammar, log_level=0)

    def accepts(self, grammar: str, tokens: list[int]) -> bool:
        matcher = self.matcher(grammar)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def token_bytes(self, token: int) -> bytes:
        # llguidance marks special tokens by the byte 0xFF, and so drops it.
        return self.trie.decode_bytes([token]) or b"\xff"

    @cached_property
    def trie(self) -> LLTokenizer:
        """Built on first use, which takes up to a second."""
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, max(self.size, len(self._tokenizer)))
        except ValueError as error:
            raise BadRequest(
                f"This model's tokenizer does not support logprobs, tools or response_format: {error}",
                "unsupported_parameter",
            ) from error
