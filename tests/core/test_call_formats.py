"""Tool calls in Qwen3.5's and Gemma 4's formats. Templates write the calls, and jsonschema judges the arguments."""

import json
import random
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.choices import whole
from tests import tiny
from tests.core.test_answers import Model, parse
from tests.pipeline import Pipeline
from tests.tools import ORDER, tool
from triptych.errors import BadRequest
from triptych.text.answers.markup import visible_tokens
from triptych.text.answers.parser import AnswerParser
from triptych.text.detokenizer import Detokenizer
from triptych.text.template import template_stops
from triptych.types import Message

# As in Qwen3.5, thinking is open by default, and a value that is no list or object is written as Python prints it.
XML = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '\n' if not loop.first }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
GEMMA = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ show(tools or []) }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{{ '<|tool_response>' if m.tool_calls else '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"]


def gemma(template=GEMMA):
    tokenizer = tiny.tokenizer(template, tags=())
    tokenizer.add_tokens(GEMMA_TOKENS, special_tokens=True)
    return Model(template, tokenizer)


MODELS = {"xml": Model(XML), "gemma": gemma(), "xml as text": Model(XML, tags=()), "gemma as text": Model(GEMMA)}
each_format = pytest.mark.parametrize("name", ["xml", "gemma"])


def written(model, *calls):
    """The tokens that the model's template writes for calls, each a name and arguments."""
    calls = [{"id": "1", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    text = model.template.render([Message("user", ("hi",)), Message("assistant", (), {"tool_calls": calls})])
    opening, closing = ("<|tool_call>", "<tool_call|>") if "<|tool_call>" in text else ("<tool_call>", "</tool_call>")
    return model.template.encode(text[text.index(opening) : text.rindex(closing) + len(closing)])


def text_of(model, form, tokens):
    """The pieces that the decoder stage would give the parser."""
    hidden = model.vocabulary.special - {model.vocabulary.added.get(token) for token in visible_tokens(form)}
    detokenizer = Detokenizer(model.vocabulary.backend, (), frozenset(hidden))
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def calls_in(form, pieces):
    return [(name, json.loads(arguments)) for name, arguments in parse(form, pieces)[2]]


def typed(value):
    """Python takes True for 1, and JSON does not."""
    return json.dumps(value, sort_keys=True)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


LOOKALIKES = ["</parameter>x", "<parameter=a>\n", "</function>", "</tool_call>", "<tool_call|>", '<|"|', "<think>"]
TEXTS = st.lists(st.sampled_from([*LOOKALIKES, "5", "None", "true", *'\n "\\{}[],:é猫']), max_size=4).map("".join)
TEXTS = TEXTS.filter(lambda text: "\n</parameter>" not in text)
KEYS = st.sampled_from(["a", "ab", "B", "due date", "naïve", "type", "$x"])
# Each is a schema, and a value that satisfies it.
SCALARS = st.one_of(
    st.tuples(st.just({"type": "string"}), TEXTS),
    TEXTS.map(lambda text: ({"enum": [text, "other"]}, text)),
    TEXTS.map(lambda text: ({"type": "string", "minLength": len(text), "maxLength": len(text) + 30}, text)),
    st.tuples(st.just({"type": ["string", "null"]}), st.sampled_from([None, "", "5", "nul", "None yet"])),
    st.tuples(st.just({"type": ["string", "integer"]}), st.sampled_from([12, "12 High St", "1.5", "true"])),
    st.tuples(st.just({"type": "integer", "minimum": -9}), st.integers(-9, 999)),
    st.tuples(st.just({"type": "number"}), st.floats(allow_nan=False, allow_infinity=False)),
    st.tuples(st.just({"type": "boolean"}), st.booleans()),
    st.tuples(st.just({}), st.sampled_from([None, True, 2.5, "word", [1, "a"], {"k": [None]}])),
)


def objects(members):
    def build(chosen):
        schema = closed(**{key: member[0] for key, (member, _) in chosen.items()})
        schema["required"] = [key for key, (_, presence) in chosen.items() if presence == "required"]
        return schema, {key: member[1] for key, (member, presence) in chosen.items() if presence != "absent"}

    presences = st.sampled_from(["required", "optional", "absent"])
    return st.dictionaries(KEYS, st.tuples(members, presences), max_size=4).map(build)


def arrays(members):
    return st.builds(lambda m, n: ({"type": "array", "items": m[0]}, [m[1]] * n), members, st.integers(0, 2))


ARGUMENTS = objects(st.recursive(SCALARS, lambda inner: objects(inner) | arrays(inner), max_leaves=4))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=40)
@given(case=ARGUMENTS, strict=st.booleans(), cuts=st.sets(st.integers(0, 300)))
def test_what_a_template_writes_is_allowed_and_read_back(name, case, strict, cuts):
    model = MODELS[name]
    schema, arguments = case
    form = model.form(tools=(tool("f", schema, strict), tool("f2", {})), thinking=False)
    calls = [("f", arguments), ("f2", {})]
    tokens = written(model, *calls)
    assert model.vocabulary.accepts(form.grammar, tokens)
    pieces = text_of(model, form, tokens)
    text = "".join(pieces)
    for split in (pieces, [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text) + 300])]):
        assert typed(calls_in(form, split)) == typed(calls)


TREE = closed(
    name={"type": "string", "maxLength": 3}, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
)
SHORT = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": 3, "maximum": 40}
SCHEMAS = [
    ORDER,
    TREE,
    closed(a={"anyOf": [SHORT, SMALL, {"type": "null"}, {"type": "array", "items": SMALL, "maxItems": 2}]}),
    closed(code={"type": "string", "pattern": r"^[A-Z]{2}\d/$|^x$"}, id={"type": "string", "format": "uuid"}),
    closed(a={"enum": [1, "one", None, True, [1, "a"], {"k": 2}]}, b={"type": "number", "minimum": 0, "maximum": 1}),
    closed(a={"type": "array", "prefixItems": [SHORT, SMALL], "items": SMALL, "minItems": 3, "maxItems": 4}),
    closed(a={"allOf": [SMALL, {"maximum": 5}]}, **{"xml:lang": SHORT}),
    {"anyOf": [closed(kind={"const": "a"}, size=SMALL), closed(kind={"const": "b"}, size=SHORT)]},
]  # fmt: skip


@each_format
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_whatever_the_grammar_allows_satisfies_the_schema(name, schema):
    model = MODELS[name]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "thinking": False}
    form = model.form(tools=(tool("f", schema, strict=True),), **options)
    rng = random.Random(0)
    for _ in range(12):
        matcher = model.vocabulary.matcher(form.grammar)
        tokens = []
        while not matcher.is_accepting():
            assert not matcher.is_error(), matcher.get_error()
            tokens.append(int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)))))
            matcher.consume_token(tokens[-1])
        [(_, arguments)] = calls_in(form, text_of(model, form, tokens))
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


TEA = {"item": "tea", "count": 2, "notes": []}


@each_format
@pytest.mark.parametrize(
    ("calls", "options", "allowed"),
    [
        ([("order", TEA), ("note", {"y": 1})], {}, True),
        ([("order", TEA | {"count": 13})], {}, False),
        ([("order", TEA | {"more": 1})], {}, False),
        ([("order", {"item": "tea"})], {}, False),
        ([("other", {})], {}, False),
        ([("note", {})], {"tool_choice": "none"}, False),
        ([("note", {})], {"tool_choice": "required"}, False),
        ([("note", {"x": 1, "y": "a"})], {"tool_choice": "required"}, True),
        ([("order", TEA)], {"tool_choice": "required", "only_tool": "note"}, False),
        ([("note", {}), ("note", {})], {"parallel_tool_calls": False}, False),
        ([("order", TEA)], {"schema": {"type": "integer"}}, True),
    ],
)
def test_which_calls_the_grammar_allows(name, calls, options, allowed):
    model = MODELS[name]
    tools = (tool("order", strict=True), tool("note", {"required": ["x"]}))
    form = model.form(tools=tools, thinking=False, **options)
    assert model.vocabulary.accepts(form.grammar, written(model, *calls)) == allowed


@pytest.mark.parametrize(
    ("name", "thought"), [("xml", "Hm.\n</think>\n\n"), ("gemma", "<|channel>thought\nHm.<channel|>")]
)
def test_reasoning_and_text_come_before_calls(name, thought):
    model = MODELS[name]
    form = model.form(tools=(tool("order"),), thinking=True)
    tokens = model.tokenizer.encode(f"{thought}One <function=order> call:order{{\n\n") + written(model, ("order", TEA))
    assert model.vocabulary.accepts(form.grammar, tokens)
    reasoning, content, [[_, arguments]] = parse(form, text_of(model, form, tokens))
    assert (reasoning, content, json.loads(arguments)) == ("Hm.", "One <function=order> call:order{", TEA)
    assert model.form(thinking=False).reasoning == "never"
    assert model.form().reasoning == {"xml": "open", "gemma": "never"}[name]


@each_format
@pytest.mark.parametrize("types", ["string", ["string", "null"]])
def test_a_string_is_streamed_before_it_ends(name, types):
    model = MODELS[name]
    form = model.form(tools=(tool("f", closed(a={"type": types})),), thinking=False)
    text = "".join(text_of(model, form, written(model, ("f", {"a": 'one "two" three'}))))
    [piece] = AnswerParser(form).add(text.partition(" three")[0]).calls
    assert (piece.name, piece.arguments) == ("f", '{"a": "one \\"two\\"')


@each_format
def test_a_long_maximum_length_does_not_exhaust_the_matcher(name):
    model = MODELS[name]
    schema = closed(a={"type": ["string", "array"], "maxLength": 50_000})
    matcher = model.vocabulary.matcher(model.form(tools=(tool("f", schema, True),), thinking=False).grammar)
    for token in written(model, ("f", {"a": 'x<|"|\n</parameter'})):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


def test_xml_values_keep_to_their_types_without_strict():
    model = MODELS["xml"]
    form = model.form(tools=(tool("f", closed(n={"type": "integer"}, s={"type": "string"})),), thinking=False)
    assert not model.vocabulary.accepts(form.grammar, written(model, ("f", {"n": "many"})))
    tokens = written(model, ("f", {"s": 5, "other": "[NaN]", "n": "5"}))
    assert model.vocabulary.accepts(form.grammar, tokens)
    assert calls_in(form, text_of(model, form, tokens)) == [("f", {"s": "5", "other": "[NaN]", "n": 5})]


@each_format
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (closed(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (closed(a={"type": "string", "format": "ipv6"}), "format 'ipv6' cannot be enforced"),
        ({"patternProperties": {"^a": SHORT}}, "patternProperties cannot be enforced"),
        (closed(a={"$ref": "#/$defs/missing"}), "missing"),
        ({"properties": 3}, "properties"),
    ],
)
def test_only_a_strict_tool_must_have_a_schema_that_can_be_enforced(name, schema, cause):
    model = MODELS[name]
    assert model.vocabulary.accepts(
        model.form(tools=(tool("f", schema),), thinking=False).grammar, written(model, ("f", {}))
    )
    with pytest.raises(BadRequest, match=f"^tools: the schema is not supported: .*{cause}"):
        model.form(tools=(tool("f", schema, strict=True),))


def test_gemmas_turn_ends_where_it_awaits_results():
    model = MODELS["gemma"]
    stops = model.tokenizer.convert_ids_to_tokens(template_stops(model.tokenizer, GEMMA))
    assert stops == ["<|im_end|>", "<|tool_response>"]


@pytest.mark.parametrize("tags", [(), ("<analysis>", "</analysis>", "<answer>", "</answer>")])
def test_keye_may_call_a_tool_within_its_answer_tags(tags):
    model = Model(
        tiny.AGENT_TEMPLATE, wraps_answers=True, tags=("<think>", "</think>", "<tool_call>", "</tool_call>", *tags)
    )
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for text, parts in [
        (f"<analysis>A.</analysis><think>B.</think><answer>So.{call}</answer>", ("A.\n\nB.", "So.", [["f", "{}"]])),
        (f"<analysis>A.</analysis>{call}", ("A.", "", [["f", "{}"]])),
        ("<think>B.</think><answer>No.</answer>", ("B.", "No.", [])),
    ]:
        assert model.allows(text, tools=(tool("f"),))
        assert parse(model.form(tools=(tool("f"),)), text) == parts


@pytest.mark.parametrize("template", [XML, GEMMA], ids=["xml", "gemma"])
async def test_a_model_with_random_weights_makes_valid_calls(checkpoints, template):
    model = Pipeline(checkpoints["llama"], chat_template=template)
    options = {"tools": (tool("order"),), "tool_choice": "required", "only_tool": "order", "thinking": False}
    for seed in range(3):
        choice = whole(await model.chunks([("user", ["hi"])], 300, temperature=1, seed=seed, **options), False)
        [call] = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "order")
        jsonschema.validate(json.loads(call["function"]["arguments"]), ORDER)
