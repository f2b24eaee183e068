"""Readers that turn a call's arguments into pieces of JSON as they arrive. The text has kept to our grammar."""

import json
import re
from abc import ABC, abstractmethod
from typing import NoReturn

from triptych.text.answers.markup import GEMMA_QUOTE
from triptych.text.markers import split_at
from triptych.types import OutputFormat

PARAMETER, END_PARAMETER = "<parameter=", "\n</parameter>"
_END_FUNCTION = "</function>"
# Qwen3.5's template writes these as Python does, and Qwen3.6's as JSON.
LITERALS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_INTEGER = "-?(0|[1-9][0-9]*)"
NUMBER_PATTERNS = {"integer": _INTEGER, "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"}


class ArgumentReader(ABC):
    """It reads one call. Once it is `done`, `unread` is the text after the arguments."""

    def __init__(self) -> None:
        self.done = False
        self.unread = ""
        self._json = ""

    def add(self, text: str) -> str:
        """Returns the next piece of JSON."""
        self.unread += text
        while not self.done and self._step():
            pass
        piece = self._json
        self._json = ""
        return piece

    @abstractmethod
    def _step(self) -> bool:
        """Moves some of `unread` to `_json`. Returns whether there may be more to do."""

    def _take_until(self, *markers: str) -> tuple[str, str]:
        """Consumes and returns the text that cannot be part of a marker, and the marker after it, if that has come."""
        text, marker, self.unread = split_at(self.unread, markers)
        return text, marker


def argument_reader(output_format: OutputFormat, tool: str) -> ArgumentReader:
    if output_format.call_syntax == "xml":
        return XmlReader(output_format.parameter_types[tool])
    return GemmaReader() if output_format.call_syntax == "gemma" else JsonReader()


class JsonReader(ArgumentReader):
    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def _step(self) -> bool:
        end = self._end_of_object()
        self.done = end is not None
        self._json += self.unread[:end]
        self.unread = self.unread[end:] if self.done else ""
        return False

    def _end_of_object(self) -> int | None:
        for at, character in enumerate(self.unread):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            if character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
            if not self._depth:
                return at + 1
        return None


class XmlReader(ArgumentReader):
    """A value that may be a string or something else is held back until it is clear which."""

    def __init__(self, parameter_types: dict[str | None, frozenset[str]]) -> None:
        super().__init__()
        self._parameter_types = parameter_types
        self._json = "{"
        self._comma = ""
        self._state = self._between_parameters
        self._types: frozenset[str] = frozenset()
        self._held = ""

    def _step(self) -> bool:
        return self._state()

    def _between_parameters(self) -> bool:
        _, marker = self._take_until(PARAMETER, _END_FUNCTION)
        if marker == PARAMETER:
            self._state = self._key
        elif marker:
            self._json += "}"
            self.done = True
        return bool(marker)

    def _key(self) -> bool:
        key, marker, rest = self.unread.partition(">\n")
        if marker:
            self.unread = rest
            self._json += f'{self._comma}"{_escaped(key)}": '
            self._comma = ", "
            self._types = self._parameter_types.get(key, self._parameter_types[None])
            self._state = self._value
        return bool(marker)

    def _value(self) -> bool:
        text, marker = self._take_until(END_PARAMETER)
        self._held += text
        if marker:
            self._json += self._as_json(self._held)
            self._state = self._between_parameters
        elif "string" not in self._types and self._held.startswith(("{", "[")):
            self._json += self._held
            self._state = self._container
        elif "string" in self._types and not self._may_be_other(self._held):
            self._json += f'"{_escaped(self._held)}'
            self._state = self._string
        else:
            return False
        self._held = ""
        return True

    def _container(self) -> bool:
        text, marker = self._take_until(END_PARAMETER)
        self._json += text
        if marker:
            self._state = self._between_parameters
        return bool(marker)

    def _string(self) -> bool:
        text, marker = self._take_until(END_PARAMETER)
        self._json += _escaped(text)
        if marker:
            self._json += '"'
            self._state = self._between_parameters
        return bool(marker)

    def _may_be_other(self, start: str) -> bool:
        """Whether a value that begins so may yet turn out not to be a string."""
        if self._types == {"string"}:
            return False
        is_numeric = bool(re.fullmatch("[-+.0-9eE]+", start))
        return is_numeric or self._begins_container(start) or any(text.startswith(start) for text in LITERALS)

    def _begins_container(self, text: str) -> bool:
        return {"{": "object", "[": "array"}.get(text[:1]) in self._types

    def _as_json(self, text: str) -> str:
        if text in LITERALS and ("null" if LITERALS[text] is None else "boolean") in self._types:
            return json.dumps(LITERALS[text])
        is_number = any(re.fullmatch(NUMBER_PATTERNS[name], text) for name in self._types & NUMBER_PATTERNS.keys())
        if "string" not in self._types or is_number or (self._begins_container(text) and _is_json(text)):
            return text
        return f'"{_escaped(text)}"'


class GemmaReader(ArgumentReader):
    """The call's header has taken the opening brace."""

    def __init__(self) -> None:
        super().__init__()
        self._json = "{"
        self._depth = 1
        self._in_string = False
        # The start of a key, number or literal, whose end has not come.
        self._held = ""

    def _step(self) -> bool:
        if self._in_string:
            text, marker = self._take_until(GEMMA_QUOTE)
            self._json += _escaped(text)
        else:
            text, marker = self._take_until(GEMMA_QUOTE, *"{}[],:")
            self._held += text
        if not marker:
            return False
        if marker == GEMMA_QUOTE:
            self._in_string = not self._in_string
            self._json += '"'
            return True
        if marker == ":" and self._held:
            self._json += f'"{_escaped(self._held)}"'
        else:
            self._json += "null" if self._held == "None" else self._held
        self._held = ""
        self._json += f"{marker} " if marker in ",:" else marker
        self._depth += {"{": 1, "}": -1}.get(marker, 0)
        self.done = not self._depth
        return True


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
