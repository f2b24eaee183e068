"""How a model marks its reasoning and its tool calls."""

from dataclasses import dataclass
from typing import Literal

from triptych.text.template import ChatTemplate
from triptych.types import Message, OutputFormat, Tool

THINK, END_THINK = "<think>", "</think>"
ANALYSIS, END_ANALYSIS = "<analysis>", "</analysis>"
ANSWER, END_ANSWER = "<answer>", "</answer>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# Gemma 4's tokens. Its reasoning is a channel with the name `thought`.
CHANNEL, END_CHANNEL = "<|channel>", "<channel|>"
GEMMA_CALL, GEMMA_END_CALL = "<|tool_call>", "<tool_call|>"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class CallStyle:
    """A call is `opening`, the header, the arguments, `footer` and `closing`. Without tags it is the whole answer."""

    syntax: Literal["json", "xml", "gemma"]
    header_format: str
    footer: str
    # How the arguments {"marked": 1} are written.
    probe_arguments: str
    opening: str = CALL
    closing: str = END_CALL
    between_calls: str = "\n"

    def header(self, name: str) -> str:
        """The text between a call's opening tag and its arguments."""
        return self.header_format.replace("NAME", name)


HERMES = CallStyle("json", '\n{"name": "NAME", "arguments": ', "}\n", '{"marked": 1}')
LLAMA = CallStyle("json", '{"name": "NAME", "parameters": ', "}", '{"marked": 1}', opening="", closing="")
QWEN_XML = CallStyle("xml", "\n<function=NAME>\n", "</function>\n", "<parameter=marked>\n1\n</parameter>\n")
GEMMA = CallStyle("gemma", "call:NAME{", "}", "marked:1", GEMMA_CALL, GEMMA_END_CALL, between_calls="")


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
    for style in (HERMES, LLAMA, QWEN_XML, GEMMA):
        # A call without tags must begin its line, or else it may be a part of some other format.
        before = style.opening or "\n"
        if before + style.header("probe") + style.probe_arguments + style.footer + style.closing in text:
            return style
    return None


def reasoning_tags(template: ChatTemplate) -> tuple[str, str] | None:
    """The text before and after a model's reasoning, if the template shows any."""
    if template.mentions(CHANNEL) and template.mentions(END_CHANNEL):
        return f"{CHANNEL}thought", END_CHANNEL
    if template.mentions(THINK) or template.mentions(END_THINK):
        return THINK, END_THINK
    return None


def visible_tokens(output_format: OutputFormat) -> list[str]:
    """The tokens that an answer's parser must see, even if they are special."""
    tokens: list[str] = []
    if output_format.reasoning != "never":
        tokens += map(leading_tag, output_format.reasoning_tags)
    if output_format.calls:
        tokens += [GEMMA_CALL, GEMMA_QUOTE] if output_format.call_syntax == "gemma" else [CALL]
    if output_format.wrapped:
        tokens += [ANALYSIS, END_ANALYSIS]
    return tokens


def leading_tag(marker: str) -> str:
    """The part of a marker that may be one token: <|channel> of <|channel>thought."""
    return marker[: marker.index(">") + 1]
