"""The grammar of an answer, in llguidance's dialect of Lark. Both engines get the same one."""

import json
from typing import Any

from triptych.text.answers.markup import CALL, END_THINK, THINK, CallStyle
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, OutputFormat, Tool

# Free whitespace would let a weak model write blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    """Adding an answer's parts returns their Lark expressions, and collects the rules that those need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._rules = vocabulary, ["ANY: /(?s:.*)/", r"GAP: /\n{1,2}/"]

    def of(self, form: OutputFormat, options: ChatOptions, style: CallStyle | None, tools: list[Tool]) -> str:
        """`tools` are those that the answer may call."""
        if options.tool_choice == "required":
            bodies = []
        elif options.schema is not None:
            bodies = [self._json(options.schema)]
        else:
            bodies = [self._text(form, style)]
        if style and tools:
            bodies.append(self._calls(form, options, style, tools))
        thought = ""
        if form.reasoning != "never":
            thought = f"{self._through(END_THINK)} GAP?"
            thought = thought if form.reasoning == "open" else f"(GAP? {self._tag(THINK)} {thought})?"
        # An engine's grammar knows only the tokenizer's own end token.
        ends = " | ".join(f"<[{token}]>" for token in sorted(self._vocabulary.stop_token_ids - {self._vocabulary.eos}))
        start = f"start: {thought} ({' | '.join(bodies)})" + (f" ({ends})?" if ends else "")
        return "\n".join(("%llguidance {}", start, *self._rules))

    def _text(self, form: OutputFormat, style: CallStyle | None) -> str:
        """Any text that does not pass for a call, or for a thought that never ends."""
        # Without tags, an opening brace commits the model to a call, which the grammar then keeps to one spelling.
        barred = [] if not style else [f"ANY {_quoted(CALL)}"] if style.tagged else [r"/[\s{]/"]
        barred += [f"GAP? {_quoted(THINK)}"] * (form.reasoning == "optional")
        return self._rule("TEXT", f"ANY & ~(({' | '.join(barred)}) ANY)") if barred else "ANY"

    def _calls(self, form: OutputFormat, options: ChatOptions, style: CallStyle, tools: list[Tool]) -> str:
        forced = options.tool_choice == "required"
        choices = []
        for tool in tools:
            # A schema also fixes the order of keys. That can cost a model an argument, so it needs a reason.
            schema = {"type": "object", **tool.schema} if tool.strict or forced else {"type": "object"}
            choices.append(f"{_quoted(style.header(tool.name))} {self._json(schema, lenient=not tool.strict)}")
        call = self._rule("call", f'({" | ".join(choices)}) "}}"')
        if not style.tagged:
            python = self._vocabulary.added.get("<|python_tag|>")
            return call if python is None else f"<[{python}]>? {call}"
        closed = self._rule("closed", f'{call} "\\n" {self._tag("</tool_call>")}')
        more = f'("\\n" {self._tag(CALL)} {closed})*' if options.parallel_tool_calls and not options.only_tool else ""
        return f"{self._through(CALL) if form.text_before_calls else self._tag(CALL)} {closed} {more}"

    def _json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        return self._rule("json", f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': lenient}})}")

    def _tag(self, tag: str) -> str:
        """llguidance never lets text stand for an added token."""
        return f"<[{self._vocabulary.added[tag]}]>" if tag in self._vocabulary.added else _quoted(tag)

    def _through(self, tag: str) -> str:
        """Any text up to the first `tag`, and that tag."""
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
