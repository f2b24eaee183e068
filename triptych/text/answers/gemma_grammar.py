"""The grammar of Gemma 4's arguments, such as `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

It differs from JSON in three ways. Keys are bare and sorted, a token quotes strings, and nothing is escaped.
"""

import json
import re
from typing import Any

from triptych.text.answers.markup import GEMMA_QUOTE
from triptych.text.answers.rules import Rules, either, quoted
from triptych.text.answers.schema import Branch, Schema
from triptych.text.answers.strings import raw_string, regex

_BARE_KEY = r"[^:,{}\[\]<\s][^:,{}\[\]<\n]*"
# The first releases of the template write Python's None.
_NULL = '"null" | "None"'


class GemmaArguments:
    """Builds the rules for one tool."""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        self._rules = rules
        self._schema = schema
        self._names: dict[str, str] = {}

    def enforced(self) -> str:
        """Matches the arguments that satisfy the schema, without their outer braces."""
        return either(map(self._members, self._schema.arguments()))

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            name = self._names[key] = self._rules.new_name("value")
            self._rules.define(name, self._choices(self._schema.branches(schema)))
        return self._names[key]

    def _choices(self, branches: list[Branch]) -> str:
        choices = []
        if strings := [raw_string(self._schema, b, GEMMA_QUOTE) for b in branches if b["type"] == "string"]:
            choices.append(self._in_quotes(either(strings)))
        if numbers := [b for b in branches if b["type"] in ("number", "integer")]:
            choices.append(self._rules.json({"anyOf": numbers}, self._schema.lenient))
        for branch in branches:
            if branch["type"] == "object":
                choices.append(f'"{{" {self._members(branch)} "}}"')
            elif branch["type"] == "array":
                choices.append(f'"[" {self._items(branch)} "]"')
            elif branch["type"] == "boolean":
                choices.append(quoted(json.dumps(branch["const"])) if "const" in branch else '"true" | "false"')
            elif branch["type"] == "null":
                choices.append(_NULL)
        return either(choices)

    def _in_quotes(self, text: str) -> str:
        quote = self._rules.tag(GEMMA_QUOTE)
        if self._rules.is_token(GEMMA_QUOTE):
            return f"{quote} {self._rules.add('STRING', text)} {quote}"
        return self._rules.add("STRING", f"{quote} {text} {quote}")

    def _members(self, branch: Branch) -> str:
        if "const" in branch:
            properties = {key: {"const": value} for key, value in branch["const"].items()}
            branch = {"properties": properties, "required": list(properties), "additionalProperties": False}
        members = sorted(self._schema.members(branch), key=lambda member: member[0].lower())
        # From the last member backwards, `first` matches the remaining members, and `rest` does so after a comma.
        first = rest = '""'
        if self._schema.branches(others := branch.get("additionalProperties", True)):
            other = f"{self._other_key([*branch.get('properties', ()), *branch.get('required', ())])} "
            other += self._value(others)
            rest = f'("," {other})*'
            first = f"({other} {rest})?"
        for key, schema, required in reversed(members):
            member = f"{self._key(key)} {self._value(schema)}"
            first = self._rules.add("members", f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self._rules.add("members", f'("," {member}){"" if required else "?"} {rest}')
        return first

    def _key(self, key: str) -> str:
        """A key that the parser could not find the end of goes in quotes."""
        return quoted(f"{key}:") if re.fullmatch(_BARE_KEY, key) else f'{self._in_quotes(quoted(key))} ":"'

    def _other_key(self, keys: list[str]) -> str:
        others = f" & ~{either(map(quoted, keys))}" if keys else ""
        bare = self._rules.add("KEY", f'({regex(_BARE_KEY)}{others}) ":"')
        string = self._in_quotes(f"({raw_string(self._schema, {}, GEMMA_QUOTE)}{others})")
        return f'({bare} | {string} ":")'

    def _items(self, branch: Branch) -> str:
        if "const" in branch:
            prefix = [{"const": value} for value in branch["const"]]
            branch = {"prefixItems": prefix, "items": False, "minItems": len(prefix)}
        items = branch.get("items", True)
        has_items = bool(self._schema.branches(items))
        min_items = branch.get("minItems", 0)
        max_items = branch.get("maxItems")
        # The first item is always spelt out, because it alone has no comma.
        prefix = (branch.get("prefixItems") or ([items] if has_items else []))[:max_items]
        rest = '""'
        if has_items and max_items != len(prefix):
            most = "" if max_items is None else max_items - len(prefix)
            rest = f'("," {self._value(items)}){{{max(min_items - len(prefix), 0)},{most}}}'
        for index, schema in reversed(list(enumerate(prefix))):
            comma = '","' if index else ""
            optional = "" if index < min_items else "?"
            rest = self._rules.add("items", f"({comma} {self._value(schema)} {rest}){optional}")
        return rest
