"""A checkpoint's chat template, with users' text kept as text.

A tokenizer finds control tokens before it normalises. So a control token that a user has typed is broken by a random
mark, and the normaliser removes the mark again. All other text is tokenised in one pass, exactly as in transformers.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers

from triptych.errors import BadRequest, LoadError, context_exceeded
from triptych.types import Message


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: Any, context: int) -> None:
        if not source:
            raise LoadError("the checkpoint has no chat template; use its instruction-tuned variant")
        self._tokenizer, self._source, self._context = tokenizer, source, context
        self._mark = f"\ufdd0{secrets.token_hex(8)}"
        backend = self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        unmark = normalizers.Replace(self._mark, "")
        backend.normalizer = normalizers.Sequence([unmark, backend.normalizer]) if backend.normalizer else unmark

        added = backend.get_added_tokens_decoder().values()
        control = [t for t in added if t.special or re.fullmatch("<.+>", t.content)]
        backend.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, special=t.special, normalized=False)
                for t in control
            ]
        )
        self._in_input = _first_letters(t.content for t in control)
        # Tags such as </think> are the model's own to write, and templates look for them in its earlier turns.
        self._in_answers = _first_letters(t.content for t in control if t.special)
        self._openings = tuple({t.content[:end] for t in control for end in range(1, len(t.content))})
        self._longest_token = max(map(len, backend.get_vocab()))

    def escape(self, messages: list[Message]) -> list[Message]:
        letters = sum(len(part) for message in messages for part in message.parts if isinstance(part, str))
        if letters > self._context * self._longest_token:
            raise context_exceeded(f"over {letters // self._longest_token}", self._context)
        return [
            Message(m.role, tuple(self._escape(p, m.role) if isinstance(p, str) else p for p in m.parts))
            for m in messages
        ]

    def _escape(self, text: str, role: str) -> str:
        pattern = self._in_answers if role == "assistant" else self._in_input
        # The next part could complete a token that this one begins.
        end = self._mark if text.endswith(self._openings) else ""
        return pattern.sub(rf"\g<0>{self._mark}", text) + end

    def render(self, turns: Any) -> str:
        """`turns` are escaped messages, in the shape that the template reads."""
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    turns, chat_template=self._source, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            raise BadRequest(
                f"The model's chat template refused the messages: {error}", "invalid_value", "messages"
            ) from error

    def encode(self, text: str) -> list[int]:
        # Unlike encode, the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _first_letters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first letter of each token, also where tokens overlap."""
    choices = [
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groupby(sorted(tokens), key=lambda token: token[0])
    ]
    return re.compile("|".join(choices) or "(?!)")
