"""A checkpoint's chat template, with users' text kept as text.

A tokenizer finds control tokens before it normalises. So a control token that a user has typed is broken by a random
mark, and the normaliser removes the mark again. All other text is tokenised in one pass, exactly as in transformers.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers

from triptych.errors import BadRequest, LoadError, context_exceeded
from triptych.types import MediaInfo, Message, Tool


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, source: Any, context: int, as_part: Callable[[MediaInfo], dict[str, str]] | None = None
    ) -> None:
        """With `as_part`, the template reads a message's content as a list. Otherwise it reads a string."""
        if not source:
            raise LoadError("the checkpoint has no chat template; use its instruction-tuned variant")
        self._tokenizer = tokenizer
        self._source = source
        self._context = context
        self._as_part = as_part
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
        self._escaped_in_input = _first_letters(t.content for t in control)
        # Tags such as </think> are the model's own to write, and templates look for them in its earlier turns.
        self._escaped_in_answers = _first_letters(t.content for t in control if t.special)
        self._control_prefixes = tuple({t.content[:end] for t in control for end in range(1, len(t.content))})
        self._longest_token = max(map(len, backend.get_vocab()))

    @cached_property
    def _string_roles(self) -> set[str]:
        """The roles whose content must be a string. Given a list of parts, the template would print its repr."""

        def reads_parts(role: str) -> bool:
            user = {"role": "user", "content": [{"type": "text", "text": "a"}]}
            probe = {"role": role, "content": [{"type": "text", "text": "§"}]}
            try:
                text = self._apply([probe, user] if role == "system" else [user, probe])
            except (TemplateError, TypeError):
                return False
            return "§" in text and "'§'" not in text

        return {role for role in ("system", "assistant", "tool") if not reads_parts(role)}

    def mentions(self, text: str) -> bool:
        return text in str(self._source)

    def render(self, messages: list[Message], tools: Sequence[Tool] = (), thinking: bool | None = None) -> str:
        definitions = [tool.definition for tool in tools]
        self.check_size([definitions, [(m.parts, m.extras) for m in messages]])
        options = {} if thinking is None else {"enable_thinking": thinking}
        try:
            return self._apply(
                [self._template_message(message) for message in messages],
                tools=_map_strings(definitions, self._escape) or None,
                **options,
            )
        except TemplateError as error:
            raise BadRequest(
                f"The model's chat template refused the messages: {error}", "invalid_value", "messages"
            ) from error

    def check_size(self, value: Any) -> None:
        """Refuses strings, however they are nested, that cannot fit the context, without tokenising them."""
        sizes: list[int] = []
        _map_strings(value, lambda text: sizes.append(len(text)))
        if sum(sizes) > self._context * self._longest_token:
            raise context_exceeded(f"over {sum(sizes) // self._longest_token}", self._context)

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> str:
        # Of several named templates, the tokenizer picks the one for tools, or the default.
        source = None if isinstance(self._source, dict) else self._source
        options |= {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def _template_message(self, message: Message) -> dict[str, Any]:
        parts = _map_strings(message.parts, partial(self._escape, is_assistant=message.role == "assistant"))
        if "tool_calls" in message.extras:
            # Qwen3-VL's template writes a newline before the calls if the content has any part, even an empty one.
            parts = [part for part in parts if part != ""]
        fields = {"role": message.role, **_map_strings(message.extras, self._escape)}
        if not self._as_part:
            return fields | {"content": "\n".join(parts)}
        if message.role in self._string_roles and all(isinstance(part, str) for part in parts):
            return fields | {"content": "".join(parts)}
        content = [{"type": "text", "text": p} if isinstance(p, str) else self._as_part(p) for p in parts]
        return fields | {"content": content}

    def _escape(self, text: str, is_assistant: bool = False) -> str:
        pattern = self._escaped_in_answers if is_assistant else self._escaped_in_input
        # The next part could complete a token that this one begins.
        end = self._mark if text.endswith(self._control_prefixes) else ""
        return pattern.sub(rf"\g<0>{self._mark}", text) + end

    def encode(self, text: str) -> list[int]:
        # Unlike encode, the batch call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_plain(self, text: str) -> list[int]:
        """Encodes text outside a rendered prompt. Anything that spells a control token stays plain text."""
        return self.encode(self._escape(text))


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _first_letters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first letter of each token, also where tokens overlap."""
    choices = [
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groupby(sorted(tokens), key=lambda token: token[0])
    ]
    return re.compile("|".join(choices) or "(?!)")
