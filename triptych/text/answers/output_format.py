"""From a request's options to the form of its answer, or to a refusal."""

import re
from dataclasses import replace
from typing import Any, Literal

from triptych.errors import BadRequest, unsupported
from triptych.text.answers.grammar import Grammar
from triptych.text.answers.markup import CALL, END_THINK, THINK, call_style
from triptych.text.template import ChatTemplate
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Message, OutputFormat

# llguidance makes a rule for each item that an array must or may have, before it checks a grammar's size.
_MOST_ITEMS = 20_000


class OutputFormatBuilder:
    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, wraps: bool = False, switches: bool = False
    ) -> None:
        """`wraps` and `switches` say what a family knows, and its template does not show."""
        self._vocabulary, self._style = vocabulary, call_style(template)
        self._wraps, self._thinks = wraps, wraps or template.mentions(THINK) or template.mentions(END_THINK)
        self._switches = switches or template.mentions("enable_thinking")

    def check(self, messages: list[Message], options: ChatOptions) -> None:
        """Refuses what the chat template would drop."""
        history = any(m.role == "tool" or "tool_calls" in m.extras for m in messages)
        if not self._style and (options.tools or history):
            raise unsupported(
                "tools" if options.tools else "messages",
                "this model's chat template has no tool calls in a supported format",
            )
        if not self._switches and options.thinking not in (None, self._thinks):
            raise unsupported("chat_template_kwargs.enable_thinking", "this model's chat template has no such switch")

    def build(self, prompt: list[int], options: ChatOptions) -> OutputFormat:
        style = self._style
        tools = [t for t in options.tools if options.tool_choice != "none" and options.only_tool in (None, t.name)]
        form = OutputFormat(reasoning=self._reasoning(prompt))
        free = options.tool_choice == "auto" and options.schema is None
        if style and tools:
            calls = {CALL * style.tagged + style.header(tool.name): tool.name for tool in tools}
            form = replace(form, calls=calls, text_before_calls=free and style.tagged)
        if options.schema is None and not options.tools:
            return replace(form, wrapped=self._wraps)
        param = "tools" if options.schema is None else "response_format" + " or tools" * bool(tools)
        if _items([options.schema, *(tool.schema for tool in tools if tool.strict or not free)]) > _MOST_ITEMS:
            raise _refusal(param, f"its minItems and maxItems add up to over {_MOST_ITEMS:,}")
        grammar = Grammar(self._vocabulary).of(form, options, style if options.tools else None, tools)
        matcher = self._vocabulary.matcher(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            # The rest of llguidance's message quotes our grammar.
            cause = re.split(r"\n +\d+ \||\n<", matcher.get_error())[0]
            raise _refusal(param, cause.rpartition("JSON schema: ")[2][:300])
        return replace(form, grammar=grammar)

    def _reasoning(self, prompt: list[int]) -> Literal["never", "optional", "open"]:
        """A template may open the thought itself, or close an empty one to turn thinking off."""
        tail = self._vocabulary.backend.decode(prompt[-16:], skip_special_tokens=False).rstrip()
        if not self._thinks or tail.endswith(END_THINK):
            return "never"
        return "open" if tail.endswith(THINK) else "optional"


def _items(value: Any) -> float:
    if isinstance(value, dict):
        bounds = [abs(n) for key in ("minItems", "maxItems") if isinstance(n := value.get(key), int | float)]
        return max(bounds, default=0) + _items(list(value.values()))
    return sum(map(_items, value)) if isinstance(value, list) else 0


def _refusal(param: str, cause: str) -> BadRequest:
    return BadRequest(f"{param}: the schema is not supported: {cause}", "invalid_schema", param.split()[0])
