"""Compares a checkpoint on the generic family with transformers."""

import asyncio

import pytest

from tests import tiny_generic
from tests.pictures import noise
from tests.pipeline import Pipeline

NUM_TOKENS = 12
# The first is longer than the tiny sliding window.
TALKS = [
    [("user", ["what is this? " * 9])],
    [("user", [noise(1, (120, 90)), "Describe it"])],
    [("user", ["one", noise(2, (70, 150)), "and the other", noise(3, (130, 60))])],
]


def generic_pipeline(source, **settings):
    """As a chat model, because a parser would fetch its layout model."""
    return Pipeline(source, family="generic", kind="triptych.chat.kind:ChatModel", **settings)


async def answer(pipeline, talk, count=NUM_TOKENS):
    """The greedy tokens, and the log probability of each."""
    chunks = await pipeline.chunks(talk, count, logprobs=0)
    return [token for chunk in chunks for token in chunk.token_ids], [
        each.value for chunk in chunks for each in chunk.logprobs
    ]


async def check_equals_transformers(source, talks=TALKS):
    """The requests run in one batch. Log probabilities show a small error that leaves the tokens as they are."""
    pipeline = generic_pipeline(source)
    expected = [tiny_generic.reference_answer(source, talk, NUM_TOKENS) for talk in talks]
    answers = await asyncio.gather(*(answer(pipeline, talk) for talk in talks))
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(answers, expected, strict=True):
        assert tokens == expected_tokens
        assert logprobs == pytest.approx(expected_logprobs[: len(logprobs)], abs=2e-3)
