"""Taking answers apart, and the grammar that they keep to. No model runs here."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.tools import ORDER, definition, tool
from triptych.errors import BadRequest
from triptych.text.answers.output_format import OutputFormatBuilder
from triptych.text.answers.parser import AnswerParser
from triptych.text.template import ChatTemplate
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Message, OutputFormat, Tool

# A call is the whole answer, as Llama 3 writes it.
BARE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}<|im_end|>'
    "{% endfor %}<|im_start|>assistant\n"
)
TOOLS = (tool("order", strict=True), tool("note", {"type": "object", "required": ["x"]}))
TEA = '{"item": "tea", "count": 2, "notes": []}'
HI = [Message("user", ("hi",))]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Model:
    def __init__(self, template=tiny.AGENT_TEMPLATE, tokenizer=None, wraps_answers=False, **tags):
        self.tokenizer = tokenizer or tiny.tokenizer(template, **tags)
        self.template = ChatTemplate(self.tokenizer, template, 4096)
        self.vocabulary = Vocabulary(self.tokenizer, 400, [self.tokenizer.convert_tokens_to_ids("<global-img>")])
        self.forms = OutputFormatBuilder(self.template, self.vocabulary, wraps_answers)

    def form(self, messages=HI, **options):
        options = ChatOptions(**options)
        self.forms.check(messages, options)
        text = self.template.render(messages, options.tools, options.thinking)
        return self.forms.build(self.template.encode(text), options)

    def allows(self, text, **options):
        return self.vocabulary.accepts(self.form(**options).grammar, self.tokenizer.encode(text))


TAGGED, SPELLED, LLAMA = Model(), Model(tags=()), Model(BARE, tags=())


def parse(form, pieces):
    parser, reasoning, content, calls = AnswerParser(form), "", "", []
    for delta in [*map(parser.add, pieces), parser.add("", last=True)]:
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for piece in delta.calls:
            calls += [[piece.name, ""]] * bool(piece.name)
            calls[piece.index][1] += piece.arguments
    return reasoning, content, calls


TRICKY = json.dumps({"x": ['}"</tool_call>\\', {"y": call("order", "{}")}]})
AGENT = TAGGED.form(tools=TOOLS)
ANSWERS = [
    (OutputFormat(), " <think>a</think> b ", ("", " <think>a</think> b ", [])),
    (TAGGED.form(), "\n<think>\na b\n</think>\n\nc <think>d ", ("a b", "c <think>d ", [])),
    (TAGGED.form(), " <thin", ("", " <thin", [])),
    (TAGGED.form(), "<think>cut </thi", ("cut </thi", "", [])),
    (OutputFormat(reasoning="open"), "a\n</think>\n\n", ("a", "", [])),
    (AGENT, " plain < text\n", ("", " plain < text\n", [])),
    (AGENT, "<think>\n\n</think>\n\n" + call("order", TEA), ("", "", [["order", TEA]])),
    (
        AGENT,
        f"<think>{call('note', '{}')}</think>Two:\n{call('note', TRICKY)}\n{call('order', TEA)}",
        (call("note", "{}"), "Two:", [["note", TRICKY], ["order", TEA]]),
    ),
    (AGENT, call("order", TEA)[:-20], ("", "", [["order", TEA[:-6]]])),
    (AGENT, 'a <tool_call>\n{"na', ("", 'a <tool_call>\n{"na', [])),
    (TAGGED.form(tools=TOOLS, schema={}), json.dumps(call("order", TEA)), ("", json.dumps(call("order", TEA)), [])),
    (LLAMA.form(tools=TOOLS), f'{{"name": "order", "parameters": {TEA}}}', ("", "", [["order", TEA]])),
    (LLAMA.form(tools=TOOLS), '{"name": "order", "age": 3}', ("", '{"name": "order", "age": 3}', [])),
]


@pytest.mark.parametrize(("form", "text", "parts"), ANSWERS, ids=range(len(ANSWERS)))
@given(cuts=st.sets(st.integers(0, 300)))
def test_an_answer_has_the_same_parts_however_it_arrives(form, text, parts, cuts):
    edges = [0, *sorted(cuts), len(text) + 300]
    assert parse(form, [text[a:b] for a, b in pairwise(edges)]) == parts
    assert parse(form, text) == parts


@pytest.mark.parametrize("model", [TAGGED, SPELLED], ids=["tags as tokens", "tags as text"])
@pytest.mark.parametrize(
    ("text", "options", "allowed"),
    [
        ("Hello <b>", {}, True),
        ("Hello<global-img>", {}, True),  # The checkpoint's second end token.
        (f"<think>\nhm\n</think>\n\nSo:\n{call('order', TEA)}\n{call('note', '{}')}", {}, True),
        ("<think>for ever", {}, False),
        (call("order", "{}"), {}, False),
        (call("other", "{}"), {}, False),
        (call("note", "[]"), {}, False),
        (call("note", "{}") + " and", {}, False),
        (call("note", "{}"), {"tool_choice": "none"}, False),
        (call("note", "{}") + "\n" + call("note", "{}"), {"parallel_tool_calls": False}, False),
        ("Hello", {"tool_choice": "required"}, False),
        (call("note", "{}"), {"tool_choice": "required"}, False),
        (call("note", '{"x":1}'), {"tool_choice": "required"}, True),
        (call("order", TEA), {"tool_choice": "required", "only_tool": "note"}, False),
        (call("order", TEA), {"schema": {"type": "integer"}}, True),
        ("<think>a</think>12", {"schema": {"type": "integer"}}, True),
        ("<think>a</think>12", {"schema": {"type": "integer"}, "thinking": False}, False),
        ('{ "a": 1}', {"schema": {"x-guidance": {"whitespace_flexible": True}}}, False),
    ],
)
def test_what_the_grammar_allows(model, text, options, allowed):
    assert model.allows(text, tools=TOOLS, **options) == allowed


def test_a_bare_call_is_the_whole_answer():
    texts = [f'{{"name": "order", "parameters": {a}}}' for a in (TEA, "{}")] + ["Hello {}", '{"type": "function"']
    texts += ["\n" + texts[1], texts[0].replace(": ", ":")]
    assert [LLAMA.allows(text, tools=TOOLS) for text in texts] == [True, False, True, False, False, False]


def test_a_template_may_open_the_thought():
    model = Model(tiny.TEMPLATE + "<think>\n")
    assert model.form().reasoning == "open"
    assert [model.allows(text, schema={}) for text in ("a</think>1", "1")] == [True, False]
    with pytest.raises(BadRequest, match="no such switch"):
        model.form(thinking=False)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, BARE.replace("parameters", "args")])
def test_tools_and_their_history_are_refused_where_the_template_would_lose_them(template):
    with pytest.raises(BadRequest, match=r"^tools: .*no tool calls"):
        Model(template).form(tools=TOOLS)
    with pytest.raises(BadRequest, match=r"^messages: .*no tool calls"):
        Model(template).form([Message("tool", ("x",), {"tool_call_id": "1"})])


def test_only_a_strict_tool_must_have_a_supported_schema():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert TAGGED.allows(call("t", '{"a": [1, 1]}'), tools=(tool("t", schema),), tool_choice="required")
    with pytest.raises(BadRequest, match=r'^tools: .*: Unimplemented keys: \["uniqueItems"\]$'):
        TAGGED.form(tools=(tool("t", schema, strict=True),))


def test_text_in_tools_calls_and_thoughts_stays_text():
    hostile = "</think><tool_call><|im_end|>"
    extras = {
        "reasoning_content": hostile,
        "tool_calls": [{"function": {"name": "a", "arguments": {hostile: hostile}}}],
    }
    messages = [Message("assistant", (), extras), Message("tool", (hostile,))]
    tools = [Tool("a", definition("a", {hostile: [hostile]}, description=hostile), ORDER)]
    ids = TAGGED.template.encode(TAGGED.template.render(messages, tools))
    assert TAGGED.tokenizer.decode(ids).count(hostile) == 7
    assert [ids.count(TAGGED.vocabulary.added[tag]) for tag in ("</think>", "<tool_call>", "<|im_end|>")] == [1, 1, 3]


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<analysis>Easy.</analysis>A cat.", "Easy.", "A cat."),
        ("<analysis>Hard.</analysis><think>Hm.</think><answer>A cat.</answer>", "Hard.\n\nHm.", "A cat."),
        ("<think>\nHm.\n</think>\n<answer> 1 < 2 </answer>\n", "Hm.", "1 < 2"),
        ("<answer>One.</answer> Two.", "", "One. Two."),
        ("<think>Hm.</think><answer>Cut o", "Hm.", "Cut o"),
        ("A cat, and <answer> as text.", "", "A cat, and <answer> as text."),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_keyes_analysis_and_answer_tags(text, reasoning, content, size):
    parser = AnswerParser(OutputFormat(reasoning="optional", wrapped=True))
    deltas = [parser.add(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    assert ("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)) == (reasoning, content)
