"""The rules of one grammar, in llguidance's dialect of Lark. A name in capitals is a lexeme, which is a regex."""

import json
from collections.abc import Iterable
from typing import Any

from triptych.text.answers.markup import leading_tag
from triptych.text.answers.schema import UnsupportedSchema
from triptych.text.vocabulary import Vocabulary

# Free whitespace would let a weak model write blanks until its tokens run out.
_JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_CHARACTERS = 16_000_000


class Rules:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._added = vocabulary.added
        self._lines = ["ANY: /(?s:.*)/", r"GAP: /\n{1,2}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join(("%llguidance {}", f"start: {start}", *self._lines))

    def add(self, kind: str, body: str, flags: str = "") -> str:
        """Names an expression. A `kind` in capitals makes a lexeme."""
        if (kind, body) not in self._names:
            self._names[kind, body] = self.new_name(kind)
            self.define(self._names[kind, body] + flags, body)
        return self._names[kind, body]

    def new_name(self, kind: str) -> str:
        """A recursive rule needs its name before it can be defined."""
        self._num_names += 1
        return f"{kind}_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise UnsupportedSchema("it is too complex")
        self._lines.append(f"{name}: {body}")

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        return self.add("json", f"%json {json.dumps(schema | {'x-guidance': _JSON_WHITESPACE | {'lenient': lenient}})}")

    def is_token(self, tag: str) -> bool:
        return tag in self._added

    def tag(self, marker: str) -> str:
        """llguidance never lets text stand for an added token."""
        tag = leading_tag(marker)
        if not self.is_token(tag):
            return quoted(marker)
        return f"<[{self._added[tag]}]> {quoted(marker.removeprefix(tag))}".removesuffix(' ""')

    def text_until(self, tag: str) -> str:
        """Matches any text up to and including the first `tag`."""
        if self.is_token(tag):
            return f"{self.add('TEXT', f'ANY & ~(ANY {quoted(tag)} ANY)')} {self.tag(tag)}"
        return self.add("text", f"ANY {quoted(tag)}", "[lazy]")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(choices: Iterable[str]) -> str:
    if not (body := " | ".join(choices)):
        raise UnsupportedSchema("no value can satisfy it")
    return f"({body})"
