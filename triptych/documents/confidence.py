"""Confidence scores for what the model read, in the shape and by the definitions of Mistral's OCR API."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

from triptych.text.page import Block

Granularity = Literal["page", "block", "word"]


def with_scores(blocks: list[Block], scores: Sequence[tuple[str, float]]) -> list[Block]:
    """Gives each word of the blocks the log probabilities of the tokens that wrote it."""
    if not scores:
        return blocks
    # A dialect adds and removes markup, so words are found by their letters and digits alone.
    letters = "".join(_letters(text) for text, _ in scores)
    token_at = [index for index, (text, _) in enumerate(scores) for _ in _letters(text)]
    position = 0
    scored = []
    for block in blocks:
        words = []
        for word in block.all_text.split():
            key = _letters(word)
            start = letters.find(key, position)
            start = start if start >= 0 else letters.find(key)
            if key and start >= 0:
                position = start + len(key)
                words.append((word, tuple(scores[index][1] for index in dict.fromkeys(token_at[start:position]))))
        scored.append(replace(block, scores=tuple(words)))
    return scored


def block_scores(block: Block) -> dict[str, Any] | None:
    if not block.scores:
        return None
    return {
        "average_content_confidence_score": fmean(math.exp(each) for _, word in block.scores for each in word),
        "minimum_content_confidence_score": min(math.exp(fmean(word)) for _, word in block.scores),
        "block_type_confidence_score": None,
    }


def word_scores(block: Block, text: str, start: int = 0, end: int | None = None) -> list[dict[str, Any]]:
    """Those of the block's words that stand in `text`, between `start` and `end`."""
    found = []
    for word, logprobs in block.scores:
        index = text.find(word, start, end)
        if index >= 0:
            found.append({"text": word, "confidence": math.exp(fmean(logprobs)), "start_index": index})
            start = index + len(word)
    return found


def page_scores(parts: Sequence[tuple[Block, str]], markdown: str, granularity: Granularity) -> dict[str, Any] | None:
    """`parts` are the blocks, each with its text in the page's `markdown`. It is None if the model read none."""
    words = [logprobs for block, _ in parts for _, logprobs in block.scores]
    if not words:
        return None
    if granularity == "word":
        values = [math.exp(fmean(logprobs)) for logprobs in words]
    else:
        values = [math.exp(each) for logprobs in words for each in logprobs]
    scores: dict[str, Any] = {
        "average_page_confidence_score": fmean(values),
        "minimum_page_confidence_score": min(values),
    }
    if granularity == "word":
        scores["word_confidence_scores"] = []
        position = 0
        for block, text in parts:
            start = markdown.find(text, position)
            if start >= 0 and block.label not in ("header", "footer"):
                position = start + len(text)
                scores["word_confidence_scores"] += word_scores(block, markdown, start, position)
    return scores


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)
