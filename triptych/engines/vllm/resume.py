"""Resumes an answer that another replica began. vLLM cannot be told that a prompt ends in earlier output."""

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
    """Yields the tokens after `sampling.resume_tokens`, which are usually just appended to the prompt.

    A grammar, or a penalty on the output, has a state that only generating the answer again can restore.
    """
    resume_tokens = list(sampling.resume_tokens)
    if resume_tokens and (prompt.form.grammar or sampling.presence_penalty or sampling.frequency_penalty):
        unmatched = resume_tokens
        async with aclosing(generate(prompt, sampling)) as chunks:
            async for chunk in chunks:
                known = min(len(unmatched), len(chunk.token_ids))
                if chunk.token_ids[:known] != unmatched[:known]:
                    break
                unmatched = unmatched[known:]
                if len(chunk.token_ids) > known:
                    yield replace(chunk, token_ids=chunk.token_ids[known:], scores=chunk.scores[known:])
        if not unmatched:
            return
        if prompt.form.grammar:
            raise Unavailable("The decoder was replaced in mid-answer. Send the request again.", "stage_unavailable")
    rest = replace(
        sampling, max_tokens=sampling.max_tokens - len(resume_tokens), seed=sampling.seed + len(resume_tokens)
    )
    async with aclosing(generate(_extend_prompt(prompt, resume_tokens), rest)) as chunks:
        async for chunk in chunks:
            yield chunk


def _extend_prompt(prompt: Prompt, tokens: list[int]) -> Prompt:
    if not tokens:
        return prompt
    positions = prompt.positions
    if positions is not None:
        new_positions = positions.max() + 1 + np.arange(len(tokens), dtype=positions.dtype)
        positions = np.concatenate((positions, np.tile(new_positions, (len(positions), 1))), axis=1)
    return replace(prompt, token_ids=prompt.token_ids + tokens, positions=positions)
