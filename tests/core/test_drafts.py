"""Drafts change no token, whatever they say, and the text layer's are good."""

import random
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.pdfs import prose
from tests import tiny, tiny_parse
from tests.core.test_nemotron import GOLDEN, PAGES
from tests.pictures import noise
from tests.pipeline import DEVICES, Pipeline
from triptych.engines.native.drafts.text import TextDrafter
from triptych.engines.native.request import Request
from triptych.models.idefics3.doctags import DOCTAGS
from triptych.types import DraftHint, Prompt, SamplingParams

TALKS = [[("user", [noise(n), "Describe it" * n])] for n in range(1, 7)]


class Oracle:
    """It knows the answers, and gets about one token in five wrong."""

    taps = ()

    def __init__(self, answers):
        self.answers, self.chance = answers, random.Random(0)

    def propose(self, requests, hidden, rows, min_chance):
        rests = [self.answers[r.sampling.seed][r.num_generated :][: self.chance.randrange(16)] for r in requests]
        return [[token if self.chance.random() < 0.8 else 5 for token in rest] for rest in rests]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.4, "frequency_penalty": 0.7}, {"temperature": 0.9, "top_p": 0.9, "logprobs": 2}],
    ids=["greedy", "penalties", "sampled"],
)
async def test_any_draft_gives_the_same_tokens_also_under_pre_emption(checkpoints, options, device):
    def ask(model):
        return model.together(
            model.chunks(talk, 70, seed=n, ignore_eos=True, **options) for n, talk in enumerate(TALKS)
        )

    def tokens(answers):
        return [[token for chunk in chunks for token in chunk.token_ids] for chunks in answers]

    def logprobs(answers):
        return [entry.value for chunks in answers for chunk in chunks for entry in chunk.logprobs]

    source = checkpoints["smolvlm"]
    plain = await ask(Pipeline(source, DEVICES[device]))
    if not options:
        assert tokens(plain)[0] == tiny.reference_tokens(
            source, tiny.reference_inputs(source, TALKS[0]), 70, eos_token_id=None
        )
    model = Pipeline(source, DEVICES[device], decoder={"kv_cache_tokens": 480})
    model.engine._drafters = [Oracle(tokens(plain))]
    drafted = await ask(model)
    assert tokens(drafted) == tokens(plain)
    assert logprobs(drafted) == pytest.approx(logprobs(plain), abs=1e-3)
    stats = model.engine.stats()
    assert stats["generated"] > 2 * stats["steps"] and stats["drafted"] > stats["accepted"]
    assert stats["preemptions"] > 0 == stats["kv_pages_held"]


@pytest.mark.parametrize("device", DEVICES)
async def test_a_drafter_gets_the_taps_that_it_asks_for(nemotron, monkeypatch, device):
    seen = []

    class Tapping:
        taps = (0, 2)

        def propose(self, requests, hidden, rows, min_chance):
            seen.append((requests[0].tokens[len(GOLDEN[0]) : -1], hidden[rows[0]].cpu()))
            return [[7, 8]]

    monkeypatch.setattr("triptych.engines.native.drafts.choice.MtpDrafter", lambda _: Tapping())
    model = Pipeline(nemotron, DEVICES[device], decoder={"drafters": ["mtp"]})
    await model.read(PAGES[0], max_tokens=5, ignore_eos=True)
    tokens, hidden = seen[-1]
    states = tiny_parse.states(nemotron, GOLDEN[0], tokens)
    torch.testing.assert_close(hidden, torch.cat([states[n][-1] for n in (-1, 0, 2)]), atol=1e-3, rtol=0)


def replay(output, layer, min_chance=0.1):
    """The tokens a step, and the guesses for each token, if a model wrote `output`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([output], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(["<text>", "</text>"])
    wanted, drafter = tokenizer.encode(output).ids, TextDrafter(tokenizer, 10**6)
    request = Request(replace(Prompt([0]), hint=DraftHint(layer, DOCTAGS.opens)), (), SamplingParams(10**6))
    steps = guesses = 0
    while request.num_generated < len(wanted):
        (draft,) = drafter.propose([request], None, [0], min_chance) if request.num_generated else [[]]
        steps, guesses = steps + 1, guesses + len(draft)
        for guess, token in zip([*draft, None], wanted[request.num_generated :], strict=False):
            request.append(token)
            if guess != token:
                break
    return len(wanted) / steps, guesses / len(wanted)


def test_a_true_layer_pays_in_any_order_and_a_false_one_is_given_up():
    blocks = [prose(n, lines=4) for n in range(12)]
    output = "".join(
        f"<text><loc_50><loc_{40 * n + 7}><loc_450><loc_{40 * n + 33}>{' '.join(lines)}</text>\n"
        for n, lines in enumerate(blocks)
    )
    layer = "\r\n".join(line for lines in blocks for line in lines)
    assert replay(output, layer)[0] > 5
    assert replay(output, "\n".join(" ".join(lines) for lines in blocks[::-1]).replace("fi", "\ufb01"))[0] > 4
    speed, guesses = replay(output, layer[::-1])
    assert speed > 1 and guesses < 0.7
    assert replay(output, layer, min_chance=1) == (1, 0)
