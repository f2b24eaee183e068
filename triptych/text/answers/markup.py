"""How a model marks its reasoning and its tool calls."""

from dataclasses import dataclass

from triptych.text.template import ChatTemplate
from triptych.types import Message, OutputFormat, Tool

THINK, END_THINK = "<think>", "</think>"
ANALYSIS, END_ANALYSIS = "<analysis>", "</analysis>"
ANSWER, END_ANSWER = "<answer>", "</answer>"
CALL = "<tool_call>"

_PROBE = '{"name": "probe", "KEY": {"marked": 1}}'


@dataclass(frozen=True)
class CallStyle:
    """A call is a JSON object with its arguments under `key`: between tags, or else alone as the whole answer."""

    key: str
    tagged: bool

    def header(self, name: str) -> str:
        """The text between a call's opening tag and its arguments."""
        newline = "\n" if self.tagged else ""
        return newline + f'{{"name": "{name}", "{self.key}": '


def visible_tokens(output_format: OutputFormat) -> list[str]:
    """The tokens that an answer's parser must see, even if they are special."""
    tokens = []
    if output_format.reasoning != "never":
        tokens += [THINK, END_THINK]
    if output_format.calls:
        tokens.append(CALL)
    if output_format.wrapped:
        tokens += [ANALYSIS, END_ANALYSIS]
    return tokens


def call_style(template: ChatTemplate) -> CallStyle | None:
    """Renders a probe call. Returns None if the template leaves tools out, or writes calls in an unknown format."""
    function = {"name": "probe", "description": "a probe", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call_0", "type": "function", "function": {"name": "probe", "arguments": {"marked": 1}}}
    messages = [
        Message("user", ("question",)),
        Message("assistant", (), {"tool_calls": [call]}),
        Message("tool", ("result",), {"tool_call_id": "call_0"}),
    ]
    try:
        text = template.render(messages, [Tool("probe", {"type": "function", "function": function}, {})])
    except Exception:  # A template that knows no tools can fail in any way.
        return None
    if "a probe" not in text:
        return None
    if f"{CALL}\n{_PROBE.replace('KEY', 'arguments')}\n</tool_call>" in text:
        return CallStyle("arguments", tagged=True)
    if "\n" + _PROBE.replace("KEY", "parameters") in text:
        return CallStyle("parameters", tagged=False)
    return None
