"""Runs a parser's decoder over one page, and stops it if it starts to repeat itself."""

import asyncio
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from triptych.documents.loops import loop_start
from triptych.documents.types import PageOptions, ParserFinishReason, ParserOutput
from triptych.engines.protocol import Engine
from triptych.models.multimodal import SupportsPages
from triptych.text.dialect import Dialect
from triptych.types import DraftHint, Embeddings, MediaInfo, Prompt, SamplingParams

# After a loop, the model resumes from the loop's first repeat, with the next of these temperatures.
_RETRY_TEMPERATURES = (0.5, 0.9)
_LOOP_CHECK_TOKENS = 32
# A formula that takes more has gone astray, and the text layer has its own reading.
_MAX_FORMULA_TOKENS = 768


class PageReader:
    def __init__(self, processor: SupportsPages, dialect: Dialect, engine: Engine) -> None:
        self._processor = processor
        self._engine = engine
        self._vocabulary = processor.vocabulary
        self._dialect = dialect

    async def read(self, media_info: MediaInfo, embeddings: Sequence[Embeddings], options: PageOptions) -> ParserOutput:
        page_info = media_info.page
        dialect = self._dialect
        assert page_info
        prompt = await asyncio.to_thread(self._processor.page_prompt, media_info)
        max_tokens = max(min(options.max_tokens or dialect.max_tokens, self._engine.context - len(prompt.token_ids)), 1)
        temperatures = [0.0, *_RETRY_TEMPERATURES]
        if page_info.crop and page_info.crop.kind == "formula":
            max_tokens = min(max_tokens, _MAX_FORMULA_TOKENS)
            temperatures = temperatures[:1]
        # The model's confidence decides a doubtful rotation, and whether a picture's text is kept.
        needs_scores = options.with_confidence or len(page_info.rotations) > 1 or page_info.crop is not None
        adapter = self._processor.model.decoder_adapter(options.adapter)
        sampling = SamplingParams(
            max_tokens,
            repetition_penalty=dialect.repetition_penalty,
            stop_token_ids=frozenset() if options.ignore_eos else self._vocabulary.stop_token_ids,
            logprobs=0 if needs_scores else None,
            adapter=adapter,
            background=options.background,
        )
        tokens: list[int] = []
        logprobs: list[float] = []
        for retries, temperature in enumerate(temperatures):
            resumed = replace(
                prompt, token_ids=prompt.token_ids + tokens, hint=DraftHint(page_info.text, dialect.opens)
            )
            attempt = replace(sampling, max_tokens=max_tokens - len(tokens), temperature=temperature, seed=retries)
            end = await self._extend(tokens, logprobs, resumed, embeddings, attempt)
            if end != "repeated":
                break
        scores = tuple((piece, p) for p, piece in zip(logprobs, self._page_text(tokens), strict=False) if piece)
        text = self._decode([token for token in tokens if token not in sampling.stop_token_ids])
        confidence = sum(math.exp(logprob) for _, logprob in scores) / max(len(scores), 1)
        return ParserOutput(text, end, len(tokens), retries, confidence, scores)

    async def _extend(
        self,
        tokens: list[int],
        logprobs: list[float],
        prompt: Prompt,
        embeddings: Sequence[Embeddings],
        sampling: SamplingParams,
    ) -> ParserFinishReason:
        """Generates, and appends to `tokens` and `logprobs`. A loop is cut after its first repeat."""
        # Checks fall at fixed lengths, so that the result does not depend on how the tokens arrive.
        next_check = (len(tokens) // _LOOP_CHECK_TOKENS + 1) * _LOOP_CHECK_TOKENS
        async with aclosing(self._engine.generate(prompt, embeddings, sampling)) as chunks:
            async for chunk in chunks:
                tokens += chunk.token_ids
                logprobs += [scores.chosen for scores in chunk.scores]
                while sampling.stop_token_ids and next_check <= len(tokens):
                    if kept := loop_start(tokens[:next_check], self._decode, self._dialect):
                        del tokens[kept:], logprobs[kept:]
                        return "repeated"
                    next_check += _LOOP_CHECK_TOKENS
        return "truncated" if chunk.finish_reason == "length" else "ok"

    def _decode(self, tokens: list[int]) -> str:
        return str(self._vocabulary.backend.decode(tokens, skip_special_tokens=False))

    def _page_text(self, tokens: list[int]) -> Iterator[str]:
        """For each token, what it adds to the page's words. That is nothing for a tag, or for a part of a character."""
        in_tag = False
        start = 0
        for end in range(1, len(tokens) + 1):
            piece = self._decode(tokens[start:end])
            # A character's UTF-8 may be spread over up to four tokens.
            if piece.endswith("\ufffd") and end - start < 4:
                yield ""
                continue
            start = end
            if in_tag:
                piece = f"<{piece}"
            in_tag = piece.rfind("<") > piece.rfind(">")
            yield re.sub(r"<[^>]*>?", "", piece).strip()
