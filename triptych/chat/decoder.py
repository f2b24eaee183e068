"""The decoder stage, which turns an engine's tokens into answers. It behaves the same on every engine."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

from triptych.chat.calls import Pieces
from triptych.chat.colocated_encoder import ColocatedEncoder, Image
from triptych.chat.prompts import PromptBuilder, is_quick_to_build
from triptych.engines.protocol import Engine
from triptych.errors import check_fits, invalid
from triptych.graph.calls import Ref
from triptych.models.multimodal import media_of
from triptych.models.processor import Processor
from triptych.runtime.devices.launch_priority import give_way
from triptych.text.answers.markup import visible_tokens
from triptych.text.answers.parser import AnswerParser
from triptych.text.detokenizer import Detokenizer
from triptych.types import (
    ChatOptions,
    Embeddings,
    Logprob,
    Message,
    Prompt,
    RawPrompt,
    SamplingParams,
    TextChunk,
    TokenLogprobs,
    Usage,
)


class Decoder:
    def __init__(self, processor: Processor, engine: Engine, encoder: ColocatedEncoder | None = None) -> None:
        self.engine = engine
        self.processor = processor
        self._vocabulary = processor.vocabulary
        self._defaults = processor.generation
        self._prompts = PromptBuilder(processor)
        self._encoder = encoder

    async def chat(
        self, messages: list[Message], pixels: list[Ref[Pieces]], params: list[str], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        """`generate`, from messages. It takes images only if the encoder is in this process."""
        give_way()
        if is_quick_to_build(messages, options):
            prompt = self._prompts.build(messages, options)
        else:
            prompt = await asyncio.to_thread(self._prompts.build, messages, options)
        # The KV cache may hold less than the model's context.
        check_fits(len(prompt.token_ids) + 1, self.engine.context)
        images = [Image(*each) for each in zip(media_of(messages), pixels, params, strict=True)]
        encoding: AbstractAsyncContextManager[list[Embeddings]] = nullcontext([])
        if self._encoder:
            encoding = self._encoder.embeddings(images)
        async with encoding as embeddings, aclosing(self.generate(prompt, embeddings, options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def complete(self, given: RawPrompt, options: ChatOptions) -> AsyncGenerator[TextChunk, None]:
        """`generate`, from a raw prompt."""
        prompt = await asyncio.to_thread(self._prompts.build_raw, given, options)
        async with aclosing(self.generate(prompt, [], options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        """The chunks of `options.n` answers, interleaved."""
        give_way()
        sampling = self._sampling_params(options, len(prompt.token_ids))
        if options.logprobs is not None:
            # The first use of the trie is slow, and must not block the event loop.
            await asyncio.to_thread(lambda: self._vocabulary.trie)
        resume_tokens = options.resume_tokens or {choice: [] for choice in range(options.n)}
        answers = {}
        for choice, delivered in resume_tokens.items():
            choice_sampling = replace(sampling, seed=sampling.seed + choice)
            answers[choice] = self._answer(choice, prompt, embeddings, choice_sampling, options, delivered)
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
        options: ChatOptions,
        delivered: list[list[int]],
    ) -> AsyncGenerator[TextChunk, None]:
        """One answer. `delivered` has the tokens of each chunk that an interrupted attempt had already sent."""
        sampling = replace(sampling, resume_tokens=tuple(chain(*delivered)))
        completion_tokens = len(sampling.resume_tokens)
        hidden_tokens = sampling.stop_token_ids
        if options.skip_special_tokens:
            hidden_tokens |= self._hidden_tokens(prompt)
        detokenizer = Detokenizer(self._vocabulary.backend, options.stop, hidden_tokens, prompt.is_raw)
        parser = AnswerParser(prompt.form)
        # The same chunks are replayed, so that the detokenizer and the parser hold back just what they did before.
        for tokens in delivered:
            parser.add("".join(map(detokenizer.add, tokens)), last=False)
        async with aclosing(self.engine.generate(prompt, embeddings, sampling)) as chunks:
            async for chunk in chunks:
                texts = []
                for token in chunk.token_ids:
                    texts.append(detokenizer.add(token))
                    if detokenizer.stopped:
                        break
                tokens = chunk.token_ids[: len(texts)]
                completion_tokens += len(tokens)
                finish_reason = "stop" if detokenizer.stopped else chunk.finish_reason
                if finish_reason:
                    texts.append(detokenizer.flush())
                delta = parser.add("".join(texts), last=bool(finish_reason))
                if finish_reason == "stop" and parser.ended_in_call:
                    finish_reason = "tool_calls"
                logprobs = [
                    self._logprob(token, scores)
                    for token, scores in zip(tokens, chunk.scores, strict=False)
                    if token not in sampling.stop_token_ids
                ]
                usage = Usage(len(prompt.token_ids), completion_tokens, chunk.cached_tokens)
                yield TextChunk(choice, delta, tokens, logprobs, finish_reason, usage)
                if finish_reason:
                    return

    def _hidden_tokens(self, prompt: Prompt) -> frozenset[int]:
        """Special tokens are left out of the text, except for the markers that the answer's parser looks for."""
        markers = visible_tokens(prompt.form)
        return frozenset(self._vocabulary.special - {self._vocabulary.added.get(marker) for marker in markers})

    def _logprob(self, token: int, scores: TokenLogprobs) -> Logprob:
        """Tokens that the grammar forbids have a logprob of minus infinity, and are not listed as alternatives."""
        token_bytes = self._vocabulary.token_bytes
        best = tuple(Logprob(token_bytes(other), value) for other, value in scores.best if math.isfinite(value))
        return Logprob(token_bytes(token), scores.chosen, best)

    def _sampling_params(self, options: ChatOptions, prompt_tokens: int) -> SamplingParams:
        """The checkpoint's generation config fills in what the request leaves out.

        Decoding is greedy, unless the request or that config asks for sampling.
        """
        vocab_size = self._vocabulary.size
        for token in options.logit_bias or ():
            if not 0 <= token < vocab_size:
                raise invalid("logit_bias", f"{token} is not among the {vocab_size} token ids")

        def with_default(name: str, neutral: float) -> Any:
            candidates = (getattr(options, name), self._defaults.get(name), neutral)
            return next(value for value in candidates if value is not None)

        do_sample = self._defaults.get("do_sample") or any(
            value is not None for value in (options.temperature, options.top_p, options.top_k, options.min_p or None)
        )
        room = max(self.engine.context - prompt_tokens, 1)
        max_tokens = options.max_tokens or room
        return SamplingParams(
            max_tokens=min(max_tokens, room) if options.clips_to_context else max_tokens,
            temperature=with_default("temperature", 1.0) if do_sample else 0.0,
            top_p=with_default("top_p", 1.0),
            top_k=min(max(with_default("top_k", 0), 0), vocab_size),
            min_p=options.min_p or 0.0,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            is_seeded=options.seed is not None,
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            repetition_penalty=with_default("repetition_penalty", 1.0),
            logit_bias=options.logit_bias or {},
            stop_token_ids=frozenset() if options.ignore_eos else self._vocabulary.stop_token_ids,
            logprobs=options.logprobs,
            adapter=self.processor.model.decoder_adapter(options.adapter),
            background=options.background,
        )


async def _interleaved(answers: dict[int, AsyncGenerator[TextChunk, None]]) -> AsyncGenerator[TextChunk, None]:
    """Merges the answers' chunks, and counts all their tokens in each chunk's usage.

    The other answers start once the first has a token, so that they find its prompt in the prefix cache.
    """
    completion_tokens = dict.fromkeys(answers, 0)
    first_usage: Usage | None = None
    first, *others = answers.values()
    pending = {asyncio.ensure_future(anext(first))}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            finished = done.pop()
            pending.remove(finished)
            chunk = finished.result()
            if not chunk.finish_reason:
                pending.add(asyncio.ensure_future(anext(answers[chunk.choice])))
            if first_usage is None:
                first_usage = chunk.usage
                pending |= {asyncio.ensure_future(anext(answer)) for answer in others}
            completion_tokens[chunk.choice] = chunk.usage.completion_tokens
            yield replace(chunk, usage=replace(first_usage, completion_tokens=sum(completion_tokens.values())))
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for answer in answers.values():
            await answer.aclose()
