"""Streaming, abort, sampling and usage: the same tests for every engine, against transformers."""

import asyncio
from contextlib import aclosing

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tests import tiny
from tests.client import eventually
from tests.on_vllm.probe import tensor_sizes
from tests.pictures import noise
from triptych.errors import BadRequest

HELLO = [("user", ["what is this?"])]
TALKS = [
    HELLO,
    [("user", [noise(1), "Describe it"])],
    [("user", [noise(2), "Describe it"])],
    [("user", ["one\n", noise(3, (20, 70)), "\nthe other", noise(4, (90, 20))])],
    [("user", [noise(1), "Describe it"]), ("assistant", ["it"]), ("user", ["0123456789" * 50, noise(2)])],
]


def expected(source, talk, count=24, **options):
    return tiny.reference_tokens(source, tiny.reference_inputs(source, talk), count, **options)


def reference_logits(source, talk, tokens):
    """For each of `tokens`, the logits that it was drawn from."""
    model, inputs = tiny.reference(source)[0], tiny.reference_inputs(source, talk)
    # In two calls, because an image token in the answer stands for no image.
    with torch.no_grad():
        prompt = model(**inputs, use_cache=True)
        answer = model(torch.tensor([tokens]), past_key_values=prompt.past_key_values)
    return torch.cat((prompt.logits[0, -1:], answer.logits[0, :-1]))


def is_idle(model):
    return not any(model.engine.stats()[count] for count in ("queued", "running", "waiting", "kv_pages_held"))


async def test_greedy_tokens_equal_transformers_alone_and_in_a_batch(model, source):
    answers = [expected(source, talk) for talk in TALKS]
    assert len(set(map(tuple, answers))) == len(TALKS)
    assert [await model.tokens(talk) for talk in TALKS] == answers
    assert await asyncio.gather(*(model.tokens(talk) for talk in TALKS * 2)) == answers * 2


async def test_pre_emption_changes_no_token(model, source):
    talks, before = [[("user", [noise(n, (20, 20))])] for n in range(10, 16)], model.engine.stats()["preemptions"]
    results = await model.together(model.tokens(talk, 250, ignore_eos=True) for talk in talks)
    assert model.engine.stats()["preemptions"] > before
    for talk, tokens in zip(talks, results, strict=True):
        logits = reference_logits(source, talk, tokens)
        assert (logits.max(-1).values - logits[range(250), tokens]).max() < 1e-3


async def test_usage_and_the_prefix_cache(model, source):
    async def usage(image, question):
        return (await model.chunks([("user", [image, "x" * 100, question])], 5, ignore_eos=True))[-1].usage

    first, second, other = await usage(noise(20), "a"), await usage(noise(20), "b"), await usage(noise(21), "a")
    prompt = tiny.reference_inputs(source, [("user", [noise(20), "x" * 100, "a"])])["input_ids"].shape[1]
    assert (first.prompt_tokens, first.completion_tokens, first.cached_tokens) == (prompt, 5, 0)
    assert prompt > second.cached_tokens >= 128
    assert other.cached_tokens == 0
    texts = [(await model.chunks([("user", ["y" * 200, end])], 1))[-1].usage.cached_tokens for end in "ab"]
    assert texts[0] == 0 < 128 <= texts[1]


async def test_the_first_token_comes_alone_and_only_the_last_chunk_finishes(model):
    chunks = await model.chunks(HELLO, 60, ignore_eos=True)
    assert len(chunks[0].token_ids) < 10
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[-1].usage.completion_tokens == sum(len(chunk.token_ids) for chunk in chunks) == 60


async def test_the_end_token_stops_unless_it_is_ignored(model):
    bias = {tiny.tokenizer().eos_token_id: 100}
    (chunk,) = await model.chunks(HELLO, logit_bias=bias)
    assert (chunk.delta.content, chunk.finish_reason, chunk.usage.completion_tokens) == ("", "stop", 1)
    assert len(await model.tokens(HELLO, logit_bias=bias, ignore_eos=True)) == 24


@pytest.mark.parametrize("n", [1, 3])
async def test_closing_a_stream_stops_the_work(model, n):
    async with aclosing(await model.stream(HELLO, 1000, ignore_eos=True, n=n)) as chunks:
        while (await anext(chunks)).choice < n - 1:
            pass
    # Answers that went on would fill the cache.
    shares = []
    eventually(lambda: shares.append(model.engine.stats()["kv_pages_held"]) or is_idle(model), step=0.002)
    assert max(shares) < model.engine.stats()["kv_pages"] * 0.7
    assert len(await model.tokens(HELLO, 3, ignore_eos=True)) == 3


async def test_a_request_can_fill_the_context_but_not_exceed_it(model):
    talk = [("user", ["0123456789" * 99])]
    last = (await model.chunks(talk, None, ignore_eos=True))[-1]
    assert (last.finish_reason, last.usage.prompt_tokens + last.usage.completion_tokens) == ("length", tiny.CONTEXT)
    with pytest.raises(BadRequest, match="context holds 1024"):
        await model.chunks(talk, last.usage.completion_tokens + 1)


@pytest.mark.parametrize("talk", TALKS[:2])
async def test_the_bias_and_the_repetition_penalty_equal_transformers(model, source, talk):
    token = expected(source, talk)[1]
    reference = expected(source, talk, repetition_penalty=1.6, sequence_bias=[[[token], 3.0]])
    assert await model.tokens(talk, repetition_penalty=1.6, logit_bias={token: 3.0}) == reference


async def test_presence_and_frequency_count_only_the_output(model, source):
    tokens = await model.tokens(TALKS[1], 40, presence_penalty=-1.5, frequency_penalty=0.4, ignore_eos=True)
    for place, logits in enumerate(reference_logits(source, TALKS[1], tokens)):
        counts = torch.tensor(tokens[:place], dtype=torch.int64).bincount(minlength=len(logits))
        assert (logits + 1.5 * (counts > 0) - 0.4 * counts).argmax() == tokens[place]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.4, 0, 1), (1.5, 4, 1), (0.7, 5, 0.7)])
async def test_draws_follow_transformers_distribution(model, source, temperature, top_k, top_p):
    scores = reference_logits(source, HELLO, [0]) / temperature
    wanted = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 999)(None, scores)).softmax(-1)[0]
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "n": 16}
    draws = await asyncio.gather(*(model.tokens(HELLO, 1, seed=seed, **options) for seed in range(0, 640, 16)))
    shares = torch.tensor(draws).flatten().bincount(minlength=len(wanted)) / 640
    assert (shares - wanted).abs().max() < 0.07
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_k": 1}, {"temperature": 1e-9}, {"top_p": 1e-9, "top_k": 2**40}]
)
async def test_the_narrowest_sampling_is_greedy(model, source, options):
    assert await model.tokens(HELLO, **{"temperature": 1} | options) == expected(source, HELLO)


async def test_a_seed_repeats_alone_and_in_a_batch(model):
    seeds = [0, 5, -1, 2**70 + 1]
    alone = [await model.tokens(HELLO, temperature=1, seed=seed) for seed in seeds]
    assert await asyncio.gather(*(model.tokens(HELLO, temperature=1, seed=seed) for seed in seeds)) == alone
    assert len(set(map(tuple, alone))) == 4


async def test_n_answers_differ_and_share_one_prompt(model, source):
    talk, before = [("user", [noise(30), "z" * 150])], model.engine.stats()["cache_hits"]
    chunks = await model.chunks(talk, 12, n=4, temperature=1, seed=7, ignore_eos=True)
    answers = [[token for c in chunks if c.choice == choice for token in c.token_ids] for choice in range(4)]
    assert len(set(map(tuple, answers))) == 4
    assert (chunks[-1].usage.completion_tokens, chunks[-1].usage.cached_tokens) == (48, 0)
    assert model.engine.stats()["cache_hits"] - before >= 3 * 128
    assert answers[0] == await model.tokens(talk, 12, temperature=1, seed=7, ignore_eos=True)
    assert sorted(await model.tokens(HELLO, n=2)) == sorted(expected(source, HELLO) * 2)


@pytest.mark.parametrize("count", [0, 1, 20])
async def test_logprobs_are_the_models_own_whatever_the_sampling(model, source, count):
    options = {"temperature": 1.7, "seed": 3, "repetition_penalty": 1.3, "logit_bias": {70: 4}, "ignore_eos": True}
    chunks, _ = await asyncio.gather(model.chunks(TALKS[1], logprobs=count, **options), model.chunks(HELLO, logprobs=3))
    tokens, entries = [t for c in chunks for t in c.token_ids], [entry for c in chunks for entry in c.logprobs]
    wanted, tokenizer = reference_logits(source, TALKS[1], tokens).log_softmax(-1), tiny.tokenizer()
    assert [entry.value for entry in entries] == pytest.approx(wanted[range(24), tokens].tolist(), abs=1e-3)
    assert b"".join(entry.token for entry in entries).decode(errors="replace") == tokenizer.decode(tokens)
    for entry, row in zip(entries, wanted, strict=True):
        values, ids = row.topk(count)
        assert [other.value for other in entry.best] == pytest.approx(values.tolist(), abs=1e-3)
        assert {other.token.decode(errors="replace") for other in entry.best} == {tokenizer.decode(i) for i in ids}


async def test_adapters_equal_pefts_merged_weights_beside_base_requests(model, source, adapters):
    sources = {None: source} | {name: adapters[name] / "merged" for name in model.model.adapters}
    talk = [("user", [noise(40), "Describe it" * 20])]
    answers = [expected(merged, talk) for merged in sources.values()]
    assert len(set(map(tuple, answers))) == len(sources)
    # The second round finds the others' prompts in the prefix cache.
    for _ in range(2):
        assert await asyncio.gather(*(model.tokens(talk, adapter=name) for name in sources)) == answers


def test_the_decoder_holds_no_tower_tensor(model, source, engine):
    if engine == "vllm":
        (sizes,) = tensor_sizes(model.engine)
    else:
        sizes = {name: tensor.numel() for name, tensor in model.engine._runner._network.state_dict().items()}
    assert any("embed_tokens" in name for name in sizes)
    assert not [name for name in sizes if "vision" in name or "connector" in name]
