"""Several answers, logprobs, schemas, tools, reasoning and adapters, through the `openai` client."""

import json
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel

from tests import tiny
from tests.client import at_once, messages, summary
from tests.contract.test_answers import THINKING
from tests.pictures import noise
from tests.tools import ORDER, definition

HELLO = [("user", ["what is this?"])]
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


def whole_and_streamed(graph, **request):
    """The second is put together from a stream by the client."""
    request = {"model": "vision", "messages": messages(HELLO), "max_tokens": 200, "seed": 1, **request}
    with graph.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
    return graph.openai.chat.completions.create(**request), stream.current_completion_snapshot


def test_several_answers_with_logprobs(graph):
    options = {"n": 3, "temperature": 1, "logprobs": True, "top_logprobs": 2, "max_tokens": 9}
    whole, streamed = whole_and_streamed(graph, **options, extra_body={"ignore_eos": True})
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == 27
    assert len({choice.message.content for choice in whole.choices}) == 3
    for index, (one, other) in enumerate(zip(whole.choices, streamed.choices, strict=True)):
        assert (one.index, one.message.content, one.finish_reason) == (index, other.message.content, "length")
        assert [entry.bytes for entry in one.logprobs.content] == [entry.bytes for entry in other.logprobs.content]
        assert [len(entry.top_logprobs) for entry in one.logprobs.content] == [2] * 9
        assert all(entry.logprob <= entry.top_logprobs[0].logprob < 0 for entry in one.logprobs.content)


def test_the_client_parses_a_pydantic_model(graph):
    class Size(BaseModel):
        unit: Literal["cm", "in"]
        exact: bool

    class Thing(BaseModel):
        size: Size | None

    reply = graph.openai.chat.completions.parse(
        model="vision", messages=messages([("user", [noise(1)])]), response_format=Thing, max_tokens=99, **NO_THINKING
    )
    assert isinstance(reply.choices[0].message.parsed, Thing)
    reply = graph.ask("joined", HELLO, response_format={"type": "json_object"}, max_tokens=1)
    assert reply.choices[0].message.content.startswith("{")


def test_a_call_with_reasoning_and_its_result_go_round(graph, checkpoints):
    tools = [definition("wait", {}), definition("order", ORDER)]
    request = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "order"}}, **THINKING}
    whole, streamed = (reply.choices[0] for reply in whole_and_streamed(graph, **request))
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, call.id[:5]) == ("tool_calls", "order", "call_")
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
        assert choice.message.reasoning_content == whole.message.reasoning_content
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, ORDER)

    question, result = {"role": "user", "content": "hi"}, {"role": "tool", "tool_call_id": call.id, "content": "done"}
    reply = graph.openai.chat.completions.create(
        model="vision", messages=[question, streamed.message, result], tools=tools, max_tokens=1
    )
    called = {"role": "assistant", "content": "", "reasoning_content": whole.message.reasoning_content}
    called["tool_calls"] = [{"function": {"name": "order", "arguments": arguments}}]
    tokenizer = tiny.reference(checkpoints["smolvlm"])[1].tokenizer
    prompt = tokenizer.apply_chat_template(
        [question, called, result], tools, chat_template=tiny.AGENT_TEMPLATE, add_generation_prompt=True
    )
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_apart_from_the_content(graph, stream):
    message = whole_and_streamed(graph, **THINKING, max_tokens=1)[stream].choices[0].message
    assert not message.content
    message = whole_and_streamed(graph, **THINKING, response_format={"type": "json_object"}, max_tokens=12)[stream]
    assert set(message.choices[0].message.reasoning_content) == {"a"}


def test_a_requests_model_chooses_an_adapter(graph, checkpoints, adapters, served_adapters):
    talk, before = [("user", [noise(50), "Describe it"])], graph.stage("vision-encoder")["encoded"]
    sources = {"vision": checkpoints["smolvlm"]} | {name: adapters[name] / "merged" for name in served_adapters}
    expected = [tiny.reference_answer(source, talk, 16) for source in sources.values()]
    assert at_once(lambda name: summary(graph.ask(name, talk)), list(sources)) == expected
    # An adapter that leaves the tower alone shares the base model's embeddings.
    assert graph.stage("vision-encoder")["encoded"] - before == len(sources.keys() - {"text"})
    assert (graph.ask("tower", talk).model, graph.openai.models.retrieve("tower").parent) == ("tower", "vision")
