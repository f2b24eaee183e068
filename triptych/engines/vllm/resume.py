"""Going on with an answer that another replica began. vLLM cannot be told that a prompt ends in output."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from triptych.errors import Unavailable
from triptych.types import Prompt, SamplingParams, TokenChunk

Generate = Callable[[Prompt, SamplingParams], AsyncGenerator[TokenChunk, None]]


async def generate_resumed(
    generate: Generate, prompt: Prompt, sampling: SamplingParams
) -> AsyncGenerator[TokenChunk, None]:
    """A grammar, or a penalty on the output, has a state that only writing the answer again restores."""
    resume_tokens = list(sampling.resume_tokens)
    if resume_tokens and (prompt.form.grammar or sampling.presence_penalty or sampling.frequency_penalty):
        left = resume_tokens
        async with aclosing(generate(prompt, sampling)) as chunks:
            async for chunk in chunks:
                known = min(len(left), len(chunk.token_ids))
                if chunk.token_ids[:known] != left[:known]:
                    break
                left = left[known:]
                if len(chunk.token_ids) > known:
                    yield replace(chunk, token_ids=chunk.token_ids[known:], scores=chunk.scores[known:])
        if not left:
            return
        if prompt.form.grammar:
            raise Unavailable("The decoder was replaced in mid-answer. Send the request again.", "stage_unavailable")
    rest = replace(
        sampling, max_tokens=sampling.max_tokens - len(resume_tokens), seed=sampling.seed + len(resume_tokens)
    )
    async with aclosing(generate(_extended(prompt, resume_tokens), rest)) as chunks:
        async for chunk in chunks:
            yield chunk


def _extended(prompt: Prompt, tokens: list[int]) -> Prompt:
    if not tokens:
        return prompt
    if (positions := prompt.positions) is not None:
        further = positions.max() + 1 + np.arange(len(tokens), dtype=positions.dtype)
        positions = np.concatenate((positions, np.tile(further, (len(positions), 1))), axis=1)
    return replace(prompt, token_ids=prompt.token_ids + tokens, positions=positions)
