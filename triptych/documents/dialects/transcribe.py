"""One answer of a parser, which is stopped if it starts to repeat itself. It needs only text from the decoder."""

import codecs
import math
import re
from collections.abc import Sequence
from contextlib import aclosing
from statistics import fmean
from typing import TYPE_CHECKING

from triptych.documents.loops import loop_start
from triptych.documents.types import ParserFinishReason, ParserOutput
from triptych.text.dialect import BaseDialect
from triptych.types import ChatOptions, Embeddings, Logprob, Prompt

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder

# A remote server gives no token ids. Loops are found in these pieces of text instead, which are about as long.
_PIECE = re.compile(r"<[^<>\s]{1,16}>| ?[^\W\d]{1,6}|\s{1,4}|.", re.DOTALL)
_LONGEST_PIECE = 18
_LOOP_CHECK_PIECES = 128


class _LoopWatcher:
    def __init__(self, syntax: BaseDialect) -> None:
        self._syntax = syntax
        self._ids: dict[str, int] = {}
        self._spellings: list[str] = []
        self._pieces: list[int] = []
        self._position = 0

    def before_loop(self, text: str) -> str | None:
        """If the text so far has a loop, returns it up to the end of the first repeat.

        Checks fall at fixed lengths, so that the result does not depend on how the text arrives.
        """
        while len(text) - self._position >= _LONGEST_PIECE and (match := _PIECE.match(text, self._position)):
            self._position = match.end()
            if match[0] not in self._ids:
                self._ids[match[0]] = len(self._spellings)
                self._spellings.append(match[0])
            self._pieces.append(self._ids[match[0]])
            is_due = len(self._pieces) % _LOOP_CHECK_PIECES == 0
            if is_due and (kept := loop_start(self._pieces, self._decode, self._syntax)):
                return self._decode(self._pieces[:kept])
        return None

    def _decode(self, pieces: list[int]) -> str:
        return "".join(self._spellings[piece] for piece in pieces)


async def transcribe(
    decoder: "Decoder",
    prompt: Prompt,
    embeddings: Sequence[Embeddings],
    options: ChatOptions,
    syntax: BaseDialect,
    may_reason: bool,
) -> ParserOutput:
    watcher = _LoopWatcher(syntax)
    text = ""
    logprobs: list[Logprob] = []
    end: ParserFinishReason = "ok"
    async with aclosing(decoder.generate(prompt, embeddings, options)) as chunks:
        async for chunk in chunks:
            if not may_reason:
                text += chunk.delta.reasoning
            text += chunk.delta.content
            logprobs += chunk.logprobs
            if not options.ignore_eos and (kept := watcher.before_loop(text)):
                text = kept
                end = "repeated"
                break
            if chunk.finish_reason == "length":
                end = "truncated"
    scores = _word_scores(logprobs, syntax)
    return ParserOutput(text, end, chunk.usage.completion_tokens, confidence=mean_probability(scores), scores=scores)


def mean_probability(scores: Sequence[tuple[str, float]]) -> float:
    return fmean(math.exp(logprob) for _, logprob in scores) if scores else 0.0


def _word_scores(logprobs: list[Logprob], syntax: BaseDialect) -> tuple[tuple[str, float], ...]:
    """The text and log probability of each token that is outside tags and boxes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(logprob.token) for logprob in logprobs]
    words = re.sub(rf"{syntax.box}|<[^<>]*>", lambda markup: " " * len(markup[0]), "".join(pieces))
    scores = []
    position = 0
    for piece, logprob in zip(pieces, logprobs, strict=True):
        if word := words[position : position + len(piece)].strip():
            scores.append((word, logprob.value))
        position += len(piece)
    return tuple(scores)
