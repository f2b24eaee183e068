"""The decoder stage: a prompt and its embeddings in, answers out. What is here means the same on every engine."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import chain
from typing import Any

from triptych.engines.protocol import Engine
from triptych.errors import invalid
from triptych.models.processor import Processor
from triptych.text.answers.markup import ANALYSIS, CALL, END_ANALYSIS, END_THINK, THINK
from triptych.text.answers.parser import AnswerParser
from triptych.text.detokenizer import Detokenizer
from triptych.types import ChatOptions, Embeddings, Logprob, Prompt, SamplingParams, TextChunk, TokenLogprobs, Usage


class Decoder:
    def __init__(self, processor: Processor, engine: Engine) -> None:
        self.engine = engine
        self._vocabulary, self._defaults, self._model = processor.vocabulary, processor.generation, processor.model
        self.processor = processor

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        """The chunks of `options.n` answers, interleaved."""
        sampling = self._sampling_params(options, len(prompt.token_ids))
        if options.logprobs is not None:
            await asyncio.to_thread(lambda: self._vocabulary.trie)
        answers = {
            n: self._answer(
                n, prompt, embeddings, replace(sampling, seed=sampling.seed + n), options.stop, resume_tokens
            )
            for n, resume_tokens in (options.resume_tokens or {n: [] for n in range(options.n)}).items()
        }
        async with aclosing(_interleaved(answers) if options.n > 1 else answers[0]) as chunks:
            async for chunk in chunks:
                yield chunk

    def check_health(self) -> None:
        self.engine.check_health()

    def stats(self) -> dict[str, int]:
        return self.engine.stats()

    async def _answer(
        self,
        choice: int,
        prompt: Prompt,
        embeddings: Sequence[Embeddings],
        sampling: SamplingParams,
        stops: tuple[str, ...],
        resume_tokens: list[list[int]],
    ) -> AsyncGenerator[TextChunk, None]:
        sampling = replace(sampling, resume_tokens=tuple(chain(*resume_tokens)))
        form, vocabulary, count = prompt.form, self._vocabulary, len(sampling.resume_tokens)
        markers = [THINK, END_THINK] * (form.reasoning != "never") + [CALL] * bool(form.calls)
        markers += [ANALYSIS, END_ANALYSIS] * form.wrapped
        hidden = (vocabulary.special - {vocabulary.added.get(marker) for marker in markers}) | sampling.stop_token_ids
        text, parser = Detokenizer(vocabulary.backend, stops, hidden), AnswerParser(form)
        # In the same chunks, so that both hold back just what they held back before.
        for tokens in resume_tokens:
            parser.add("".join(map(text.add, tokens)), last=False)
        async with aclosing(self.engine.generate(prompt, embeddings, sampling)) as chunks:
            async for chunk in chunks:
                pieces = []
                for token in chunk.token_ids:
                    pieces.append(text.add(token))
                    if text.stopped:
                        break
                tokens, count = chunk.token_ids[: len(pieces)], count + len(pieces)
                finish = "stop" if text.stopped else chunk.finish_reason
                delta = parser.add("".join(pieces) + (text.flush() if finish else ""), last=bool(finish))
                if finish == "stop" and parser.ended_in_call:
                    finish = "tool_calls"
                scored = zip(tokens, chunk.scores, strict=False)
                logprobs = [self._logprob(t, scores) for t, scores in scored if t not in sampling.stop_token_ids]
                usage = Usage(len(prompt.token_ids), count, chunk.cached_tokens)
                yield TextChunk(choice, delta, tokens, logprobs, finish, usage)
                if finish:
                    return

    def _logprob(self, token: int, scores: TokenLogprobs) -> Logprob:
        """Tokens that the grammar forbids are no alternatives."""
        spell = self._vocabulary.token_bytes
        best = tuple(Logprob(spell(other), value) for other, value in scores.best if math.isfinite(value))
        return Logprob(spell(token), scores.chosen, best)

    def _sampling_params(self, options: ChatOptions, prompt_tokens: int) -> SamplingParams:
        """The checkpoint's generation config fills in what the request leaves out. It is greedy unless that samples."""
        size = self._vocabulary.size
        for token in options.logit_bias or ():
            if not 0 <= token < size:
                raise invalid("logit_bias", f"{token} is not among the {size} token ids")

        def settled(name: str, neutral: float) -> Any:
            return next(v for v in (getattr(options, name), self._defaults.get(name), neutral) if v is not None)

        samples = self._defaults.get("do_sample") or any(
            value is not None for value in (options.temperature, options.top_p, options.top_k)
        )
        return SamplingParams(
            max_tokens=options.max_tokens or max(self.engine.context - prompt_tokens, 1),
            temperature=settled("temperature", 1.0) if samples else 0.0,
            top_p=settled("top_p", 1.0),
            top_k=min(max(settled("top_k", 0), 0), size),
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            repetition_penalty=settled("repetition_penalty", 1.0),
            logit_bias=options.logit_bias or {},
            stop_token_ids=frozenset() if options.ignore_eos else self._vocabulary.stop_token_ids,
            logprobs=options.logprobs,
            adapter=self._model.decoder_adapter(options.adapter),
            background=options.background,
        )


async def _interleaved(answers: dict[int, AsyncGenerator[TextChunk, None]]) -> AsyncGenerator[TextChunk, None]:
    """The others start once the first has a token, so that they find its prompt in the prefix cache."""
    counts, usage, (first, *others) = dict.fromkeys(answers, 0), None, answers.values()
    pending = {asyncio.ensure_future(anext(first))}
    try:
        while pending:
            done = next(iter((await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]))
            pending.remove(done)
            chunk = done.result()
            following = [answers[chunk.choice]] * (not chunk.finish_reason) + ([] if usage else others)
            pending |= {asyncio.ensure_future(anext(answer)) for answer in following}
            counts[chunk.choice] = chunk.usage.completion_tokens
            usage = replace(usage or chunk.usage, completion_tokens=sum(counts.values()))
            yield replace(chunk, usage=usage)
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for answer in answers.values():
            await answer.aclose()
