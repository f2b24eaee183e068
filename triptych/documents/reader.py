"""The decoder stage's way with pages: it runs a parser over one, and stops it if it starts to repeat itself."""

import asyncio
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from triptych.documents.loops import loop_start
from triptych.engines.protocol import Engine
from triptych.models.multimodal import SupportsPages
from triptych.text.dialect import Dialect
from triptych.types import (
    DraftHint,
    Embeddings,
    MediaInfo,
    PageOptions,
    ParserFinishReason,
    ParserOutput,
    Prompt,
    SamplingParams,
)

# After a loop, the model goes on from where the loop began, at each of these in turn.
_RETRY_TEMPERATURES = (0.5, 0.9)
_CHECK_EVERY = 32


class PageReader:
    def __init__(self, processor: SupportsPages, dialect: Dialect, engine: Engine) -> None:
        self._processor = processor
        self._engine = engine
        self._vocabulary = processor.vocabulary
        self.dialect = dialect

    async def read(self, media_info: MediaInfo, embeddings: Sequence[Embeddings], options: PageOptions) -> ParserOutput:
        page_info, dialect = media_info.page, self.dialect
        assert page_info
        prompt = await asyncio.to_thread(self._processor.page_prompt, media_info)
        room = max(min(options.max_tokens or dialect.max_tokens, self._engine.context - len(prompt.token_ids)), 1)
        adapter = self._processor.model.decoder_adapter(options.adapter)
        sampling = SamplingParams(
            room,
            repetition_penalty=dialect.repetition_penalty,
            stop_token_ids=frozenset() if options.ignore_eos else self._vocabulary.stop_token_ids,
            # Only a page that may be turned needs the model's confidence.
            logprobs=0 if len(page_info.rotations) > 1 else None,
            adapter=adapter,
            background=options.background,
        )
        tokens: list[int] = []
        logprobs: list[float] = []
        for retries, temperature in enumerate((0.0, *_RETRY_TEMPERATURES)):
            going_on = replace(
                prompt, token_ids=prompt.token_ids + tokens, hint=DraftHint(page_info.text, dialect.opens)
            )
            attempt = replace(sampling, max_tokens=room - len(tokens), temperature=temperature, seed=retries)
            end = await self._extend(tokens, logprobs, going_on, embeddings, attempt)
            if end != "repeated":
                break
        words = [math.exp(p) for p, word in zip(logprobs, self._words(tokens), strict=False) if word]
        text = self._decode([token for token in tokens if token not in sampling.stop_token_ids])
        return ParserOutput(text, end, len(tokens), retries, sum(words) / max(len(words), 1))

    async def _extend(
        self,
        tokens: list[int],
        logprobs: list[float],
        prompt: Prompt,
        embeddings: Sequence[Embeddings],
        sampling: SamplingParams,
    ) -> ParserFinishReason:
        """Adds to `tokens` and `logprobs`. Of a loop, one round is kept."""
        # Checks fall at fixed lengths, so that the result does not depend on how the tokens arrive.
        check = (len(tokens) // _CHECK_EVERY + 1) * _CHECK_EVERY
        async with aclosing(self._engine.generate(prompt, embeddings, sampling)) as chunks:
            async for chunk in chunks:
                tokens += chunk.token_ids
                logprobs += [scores.chosen for scores in chunk.scores]
                while sampling.stop_token_ids and check <= len(tokens):
                    if kept := loop_start(tokens[:check], self._decode, self.dialect):
                        del tokens[kept:], logprobs[kept:]
                        return "repeated"
                    check += _CHECK_EVERY
        return "truncated" if chunk.finish_reason == "length" else "ok"

    def _decode(self, tokens: list[int]) -> str:
        return str(self._vocabulary.backend.decode(tokens, skip_special_tokens=False))

    def _words(self, tokens: list[int]) -> Iterator[bool]:
        """For each token, whether it is part of the page's words, and not of a tag."""
        in_tag = False
        for token in tokens:
            piece = self._decode([token])
            outside = re.sub(r"<[^>]*>?", "", ("<" if in_tag else "") + piece)
            in_tag = (in_tag or "<" in piece) and piece.rfind("<") >= piece.rfind(">")
            yield bool(outside.strip())
