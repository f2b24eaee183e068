"""How a model marks its reasoning and its tool calls."""

from dataclasses import dataclass

from triptych.text.template import ChatTemplate
from triptych.types import Message, Tool

THINK, END_THINK, CALL = "<think>", "</think>", "<tool_call>"
ANALYSIS, END_ANALYSIS, ANSWER, END_ANSWER = "<analysis>", "</analysis>", "<answer>", "</answer>"

_PROBE = '{"name": "probe", "KEY": {"marked": 1}}'


@dataclass(frozen=True)
class CallStyle:
    """A call is a JSON object with its arguments under `key`: between tags, or else alone as the whole answer."""

    key: str
    tagged: bool

    def header(self, name: str) -> str:
        """What follows the opening tag, up to the arguments."""
        return "\n" * self.tagged + f'{{"name": "{name}", "{self.key}": '


def call_style(template: ChatTemplate) -> CallStyle | None:
    """Has the template write a call. None if it leaves tools out, or writes calls in some other way."""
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
