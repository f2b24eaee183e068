"""The grammar of an answer, in llguidance's dialect of Lark. Both engines get the same one."""

import json
from typing import Any

from triptych.text.answers.markup import CALL, END_THINK, THINK, CallStyle
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, OutputFormat, Tool

# Free whitespace would let a weak model write blanks until its tokens run out.
_JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarBuilder:
    """Builds one grammar. Each private method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = ["ANY: /(?s:.*)/", r"GAP: /\n{1,2}/"]

    def build(
        self, output_format: OutputFormat, options: ChatOptions, style: CallStyle | None, tools: list[Tool]
    ) -> str:
        """`tools` are those that the answer may call."""
        if options.tool_choice == "required":
            bodies = []
        elif options.schema is not None:
            bodies = [self._json(options.schema)]
        else:
            bodies = [self._text(output_format, style)]
        if style and tools:
            bodies.append(self._calls(output_format, options, style, tools))
        reasoning = ""
        if output_format.reasoning != "never":
            reasoning = f"{self._text_until(END_THINK)} GAP?"
        if output_format.reasoning == "optional":
            reasoning = f"(GAP? {self._tag(THINK)} {reasoning})?"
        # An engine's grammar knows only the tokenizer's own end token.
        ends = " | ".join(f"<[{token}]>" for token in sorted(self._vocabulary.stop_token_ids - {self._vocabulary.eos}))
        start = f"start: {reasoning} ({' | '.join(bodies)})" + (f" ({ends})?" if ends else "")
        return "\n".join(("%llguidance {}", start, *self._rules))

    def _text(self, output_format: OutputFormat, style: CallStyle | None) -> str:
        """Matches any text that cannot be mistaken for a tool call, or for reasoning that never ends."""
        forbidden = []
        if style and style.tagged:
            forbidden.append(f"ANY {_quoted(CALL)}")
        elif style:
            # Without tags, an opening brace commits the model to a call, which the grammar then keeps to one spelling.
            forbidden.append(r"/[\s{]/")
        if output_format.reasoning == "optional":
            forbidden.append(f"GAP? {_quoted(THINK)}")
        return self._rule("TEXT", f"ANY & ~(({' | '.join(forbidden)}) ANY)") if forbidden else "ANY"

    def _calls(self, output_format: OutputFormat, options: ChatOptions, style: CallStyle, tools: list[Tool]) -> str:
        forced = options.tool_choice == "required"
        choices = []
        for tool in tools:
            # A schema also fixes the order of keys. That can make a model skip an argument, so it is used only
            # for a strict tool or a required call.
            schema = {"type": "object", **tool.schema} if tool.strict or forced else {"type": "object"}
            choices.append(f"{_quoted(style.header(tool.name))} {self._json(schema, lenient=not tool.strict)}")
        call = self._rule("call", f'({" | ".join(choices)}) "}}"')
        if not style.tagged:
            python = self._vocabulary.added.get("<|python_tag|>")
            return call if python is None else f"<[{python}]>? {call}"
        closed = self._rule("closed", f'{call} "\\n" {self._tag("</tool_call>")}')
        more = f'("\\n" {self._tag(CALL)} {closed})*' if options.parallel_tool_calls and not options.only_tool else ""
        return f"{self._text_until(CALL) if output_format.text_before_calls else self._tag(CALL)} {closed} {more}"

    def _json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        return self._rule(
            "json", f"%json {json.dumps(schema | {'x-guidance': _JSON_WHITESPACE | {'lenient': lenient}})}"
        )

    def _tag(self, tag: str) -> str:
        """llguidance never lets text stand for an added token."""
        return f"<[{self._vocabulary.added[tag]}]>" if tag in self._vocabulary.added else _quoted(tag)

    def _text_until(self, tag: str) -> str:
        """Matches any text up to and including the first `tag`."""
        if tag in self._vocabulary.added:
            return f"{self._rule('TEXT', f'ANY & ~(ANY {_quoted(tag)} ANY)')} {self._tag(tag)}"
        return self._rule("text", f"ANY {_quoted(tag)}", "[lazy]")

    def _rule(self, kind: str, body: str, flags: str = "") -> str:
        """A name in capitals makes a lexeme."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{flags}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text)
