"""Builds an answer's format and grammar from a request's options, or refuses the request."""

import re
from dataclasses import replace
from typing import Any, Literal

from triptych.errors import BadRequest, unsupported
from triptych.text.answers.grammar import GrammarBuilder
from triptych.text.answers.markup import CALL, END_THINK, THINK, call_style
from triptych.text.template import ChatTemplate, has_tool_calls
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Message, OutputFormat

# llguidance makes a rule for each item that an array must or may have, before it checks a grammar's size.
_MAX_ARRAY_ITEMS = 20_000


class OutputFormatBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        wraps_answers: bool = False,
        has_thinking_switch: bool = False,
    ) -> None:
        """A family may know what its template does not show: that it wraps answers in tags, or can skip thinking."""
        self._vocabulary = vocabulary
        self._style = call_style(template)
        self._wraps_answers = wraps_answers
        self._thinks = wraps_answers or template.mentions(THINK) or template.mentions(END_THINK)
        self._has_thinking_switch = has_thinking_switch or template.mentions("enable_thinking")

    def check(self, messages: list[Message], options: ChatOptions) -> None:
        """Refuses what the chat template would drop."""
        if not self._style and (options.tools or has_tool_calls(messages)):
            raise unsupported(
                "tools" if options.tools else "messages",
                "this model's chat template has no tool calls in a supported format",
            )
        if not self._has_thinking_switch and options.thinking not in (None, self._thinks):
            raise unsupported("chat_template_kwargs.enable_thinking", "this model's chat template has no such switch")

    def build(self, prompt: list[int], options: ChatOptions) -> OutputFormat:
        style = self._style
        tools = [t for t in options.tools if options.tool_choice != "none" and options.only_tool in (None, t.name)]
        output_format = OutputFormat(reasoning=self._reasoning(prompt))
        may_write_text = options.tool_choice == "auto" and options.schema is None
        if style and tools:
            opening = CALL if style.tagged else ""
            calls = {opening + style.header(tool.name): tool.name for tool in tools}
            output_format = replace(output_format, calls=calls, text_before_calls=may_write_text and style.tagged)
        if options.schema is None and not options.tools:
            return replace(output_format, wrapped=self._wraps_answers)
        param = "tools"
        if options.schema is not None:
            param = "response_format or tools" if tools else "response_format"
        if (
            _count_array_items([options.schema, *(tool.schema for tool in tools if tool.strict or not may_write_text)])
            > _MAX_ARRAY_ITEMS
        ):
            raise _schema_error(param, f"its minItems and maxItems add up to over {_MAX_ARRAY_ITEMS:,}")
        grammar = GrammarBuilder(self._vocabulary).build(
            output_format, options, style if options.tools else None, tools
        )
        matcher = self._vocabulary.matcher(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            # The rest of llguidance's message quotes our grammar.
            cause = re.split(r"\n +\d+ \||\n<", matcher.get_error())[0]
            raise _schema_error(param, cause.rpartition("JSON schema: ")[2][:300])
        return replace(output_format, grammar=grammar)

    def _reasoning(self, prompt: list[int]) -> Literal["never", "optional", "open"]:
        """A template may end with <think> to start the reasoning, or with </think> to turn it off."""
        tail = self._vocabulary.backend.decode(prompt[-16:], skip_special_tokens=False).rstrip()
        if not self._thinks or tail.endswith(END_THINK):
            return "never"
        return "open" if tail.endswith(THINK) else "optional"


def _count_array_items(value: Any) -> float:
    if isinstance(value, dict):
        bounds = [abs(n) for key in ("minItems", "maxItems") if isinstance(n := value.get(key), int | float)]
        return max(bounds, default=0) + _count_array_items(list(value.values()))
    return sum(map(_count_array_items, value)) if isinstance(value, list) else 0


def _schema_error(param: str, cause: str) -> BadRequest:
    return BadRequest(f"{param}: the schema is not supported: {cause}", "invalid_schema", param.split()[0])
