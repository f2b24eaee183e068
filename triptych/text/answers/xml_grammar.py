r"""The grammar of Qwen3.5's arguments, each of which is `<parameter=KEY>\nVALUE\n</parameter>\n`.

A string is written as it is, and any other value as JSON. So only the schema tells the string "5" from the number.
"""

from typing import Any

from triptych.text.answers.arguments import END_PARAMETER, LITERALS, NUMBER_PATTERNS, PARAMETER
from triptych.text.answers.rules import Rules, either, quoted
from triptych.text.answers.schema import ALL_TYPES, Branch, Schema, UnsupportedSchema, reading_schema
from triptych.text.answers.strings import raw_string, regex

ParameterTypes = dict[str | None, frozenset[str]]

_END = quoted(END_PARAMETER)
_FIRST_CHARACTERS = {"object": r"\{", "array": r"\[", "number": r"0-9\-", "integer": r"0-9\-"}


def parameter_types(root: dict[str, Any]) -> ParameterTypes:
    """The JSON types of each parameter, and under None those of any other. An unreadable schema allows all."""
    schema = Schema(root, lenient=True)

    def types_of(part: Any) -> frozenset[str]:
        try:
            with reading_schema():
                return frozenset(branch["type"] for branch in schema.branches(part))
        except UnsupportedSchema:
            return ALL_TYPES

    types: ParameterTypes = {}
    try:
        with reading_schema():
            branches = schema.arguments()
            keys = dict.fromkeys(key for branch in branches for key in branch.get("properties", {}))
            for key in (*keys, None):
                parts = (b.get("properties", {}).get(key, b.get("additionalProperties", True)) for b in branches)
                types[key] = frozenset().union(*map(types_of, parts)) or ALL_TYPES
    except UnsupportedSchema:
        return {None: ALL_TYPES}
    return types


class XmlArguments:
    """Builds the rules for one tool."""

    def __init__(self, rules: Rules, schema: Schema, types: ParameterTypes) -> None:
        self._rules = rules
        self._schema = schema
        self._types = types

    def typed(self) -> str:
        """Matches any parameters in any order, each with a value of its type."""
        keys = [key for key in self._types if key is not None]
        choices = [f"{_opening(key)} {self._any_of_type(self._types[key])}" for key in keys]
        choices.append(f"{self._other_opening(keys)} {self._any_of_type(self._types[None])}")
        return f"{either(choices)}*"

    def enforced(self) -> str:
        """Matches the arguments that satisfy the schema, in the order of its properties."""
        return either(map(self._object, self._schema.arguments()))

    def _object(self, branch: Branch) -> str:
        if "const" in branch:
            self._schema.cannot_enforce("a const or enum for all of the arguments")
        parts = ['""']
        for key, schema, required in self._schema.members(branch):
            value = self._value(self._schema.branches(schema), self._types.get(key, self._types[None]))
            parts.append(f"({_opening(key)} {value}){'' if required else '?'}")
        if others := self._schema.branches(branch.get("additionalProperties", True)):
            keys = [*branch.get("required", ()), *(key for key in self._types if key is not None)]
            parts.append(f"({self._other_opening(keys)} {self._value(others, self._types[None])})*")
        return self._rules.add("arguments", " ".join(parts))

    def _other_opening(self, keys: list[str]) -> str:
        key = r"/[^>\n]+/"
        if keys:
            key += f" & ~{either(map(quoted, keys))}"
        return self._rules.add("KEY", f'{quoted(PARAMETER)} ({key}) ">\\n"')

    def _any_of_type(self, types: frozenset[str]) -> str:
        """The parser takes a text that is no other value as a string."""
        names = frozenset({"string"}) if "string" in types else types
        return self._value([{"type": name} for name in sorted(names)], names)

    def _value(self, branches: list[Branch], types: frozenset[str]) -> str:
        """Matches a value and its closing tag. The parser will read it as one of `types`.

        The lexer is greedy, so beside a string a value must either be one lexeme with its closing tag, or begin with a
        character that the string cannot begin with.
        """
        lexemes = []
        json_branches = []
        for branch in branches:
            if branch["type"] in ("boolean", "null"):
                values = [branch["const"]] if "const" in branch else LITERALS.values()
                lexemes += [quoted(text) for text in _literals({branch["type"]}) if LITERALS[text] in values]
            elif branch["type"] in NUMBER_PATTERNS and len(branch) == 1:
                lexemes.append(regex(NUMBER_PATTERNS[branch["type"]]))
            elif branch["type"] != "string":
                json_branches.append(branch)
        unambiguous = _only_strings(types, {branch["type"] for branch in json_branches})
        for branch in branches:
            if branch["type"] == "string":
                string = raw_string(self._schema, branch, END_PARAMETER)
                lexemes.append(string if "const" in branch else f"({' & '.join([string, *unambiguous])})")

        choices = [self._rules.add("VALUE", f"{either(lexemes)} {_END}")] if lexemes else []
        if json_branches:
            choices.append(f"{self._rules.json(self._schema.standalone(json_branches), self._schema.lenient)} {_END}")
        return self._rules.add("value", f'{either(choices)} "\\n"')


def _opening(key: str) -> str:
    return quoted(f"{PARAMETER}{key}>\n")


def _only_strings(types: frozenset[str], json_types: set[str]) -> list[str]:
    """Lexemes' expressions that together keep a string from reading as another of `types`, or beginning as JSON."""
    conditions = []
    scalars = [quoted(text) for text in _literals(types)]
    scalars += [regex(pattern) for name, pattern in NUMBER_PATTERNS.items() if name in types]
    if scalars:
        conditions.append(f"~{either(scalars)}")
    if first := "".join(_FIRST_CHARACTERS[name] for name in sorted(json_types | (types & {"object", "array"}))):
        conditions.append(f"/([^{first}](?s:.*))?/")
    return conditions


def _literals(types: set[str] | frozenset[str]) -> list[str]:
    return [text for text, value in LITERALS.items() if ("null" if value is None else "boolean") in types]
