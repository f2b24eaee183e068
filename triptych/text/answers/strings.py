"""Lexemes for strings that are written as they are, without JSON's quotes and escapes."""

import re

from llguidance import regex_to_lark

from triptych.text.answers.rules import either, quoted
from triptych.text.answers.schema import Branch, Schema

_DATE = r"\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d))"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_DURATION_TIME = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}
# An escape, a character class, or any other character.
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|.", re.DOTALL)


def raw_string(schema: Schema, branch: Branch, end: str) -> str:
    """A lexeme's expression for the strings of a branch. `end` is the marker that ends a string, and so is in none."""
    if "const" in branch:
        if end in branch["const"]:
            schema.cannot_enforce(f"a value that holds {end!r}")
            return _without(end)
        return quoted(branch["const"])
    parts = [_without(end)]
    if "minLength" in branch or "maxLength" in branch:
        parts.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "pattern" in branch:
        parts.append(_search(branch["pattern"]))
    if branch.get("format") in _FORMATS:
        parts.append(regex(_FORMATS[branch["format"]]))
    elif "format" in branch:
        schema.cannot_enforce(f"the format '{branch['format']}'")
    return f"({' & '.join(parts)})"


def regex(pattern: str) -> str:
    """As in JSON Schema, \\d and \\w match only ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _without(marker: str) -> str:
    """Any text that does not hold `marker`, whose first character must not recur in it.

    Lark's `~` would be shorter. But beside a long `maxLength`, llguidance then runs out of fuel in mid-answer.
    """
    first, *middle, last = (f"\\x{ord(character):02x}" for character in marker)
    tail = f"([^{first}{last}][^{first}]*)?"
    for character in reversed(middle):
        tail = f"([^{first}{character}][^{first}]*|{character}{tail})?"
    return f"/[^{first}]*({first}{tail})*/"


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a lexeme matches all of it and has no anchors."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    choices = []
    for tokens in alternatives:
        at_start = tokens[:1] == ["^"]
        at_end = tokens[-1:] == ["$"]
        body = regex("".join(tokens[at_start : len(tokens) - at_end]))
        choices.append(f"{'' if at_start else 'ANY'} {body} {'' if at_end else 'ANY'}")
    return either(choices)
