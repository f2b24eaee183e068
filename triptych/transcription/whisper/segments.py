"""Reads a window's tokens as segments and words, and finds where the next window begins."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from triptych.transcription.types import Segment, WindowOutput, Word
from triptych.transcription.whisper.config import FRAME_SECONDS, FRAMES_PER_EMBEDDING, TIMESTAMP_SECONDS
from triptych.transcription.whisper.sequence import Sequence
from triptych.transcription.whisper.vocabulary import Vocabulary

# The thresholds of Whisper's paper. A window is left out if the model hears no speech, and is unsure of its text.
_NO_SPEECH_PROB = 0.6
_UNSURE_LOGPROB = -1.0
# In embeddings. The alignment may give a segment's first word all of the pause before it.
_LONGEST_FIRST_WORD = 50
_LANGUAGES_WITHOUT_SPACES = {"zh", "yue", "ja", "th", "lo", "my", "km"}


class _Span(NamedTuple):
    """A segment's part of the output, and its times in embeddings from the window's start."""

    tokens: range
    start: int
    end: int


@dataclass
class _WordTokens:
    """`last` is its last spoken token, because the punctuation after that takes up the pause."""

    text: str
    first: int
    last: int


def read_window(sequence: Sequence, vocabulary: Vocabulary, token_ends: list[int] | None) -> WindowOutput:
    """With `token_ends`, which has a time in embeddings for each token of the output, the result has words."""
    window = sequence.window
    if sequence.no_speech_prob > _NO_SPEECH_PROB and sequence.avg_logprob < _UNSURE_LOGPROB:
        return WindowOutput("", None, [], [], window.frames)

    def seconds(embeddings: int) -> float:
        return min(round(window.seek * FRAME_SECONDS + embeddings * TIMESTAMP_SECONDS, 2), window.recording_seconds)

    spans, advance = _split(sequence.output, vocabulary.first_timestamp, window.frames)
    text = vocabulary.decode(sequence.output[: spans[-1].tokens.stop])
    compression_ratio = len(text.encode()) / len(zlib.compress(text.encode()))
    segments = []
    words = []
    for span in spans:
        tokens = [sequence.output[index] for index in span.tokens]
        if not (said := vocabulary.decode(tokens).strip()):
            continue
        segment = Segment(
            start=seconds(span.start),
            end=seconds(span.end),
            text=said,
            seek=window.seek,
            tokens=tokens,
            temperature=sequence.params.temperature,
            avg_logprob=sequence.avg_logprob,
            compression_ratio=compression_ratio,
            no_speech_prob=sequence.no_speech_prob,
        )
        segments.append(segment)
        if token_ends:
            for number, word in enumerate(_group_words(sequence, span.tokens, vocabulary)):
                # A word must not reach into the next window.
                end = min(token_ends[word.last], advance // FRAMES_PER_EMBEDDING)
                start = min(token_ends[word.first - 1], end)
                if number == 0:
                    start = max(start, end - _LONGEST_FIRST_WORD)
                words.append(Word(word=word.text.strip(), start=seconds(start), end=seconds(end)))
    return WindowOutput(text, sequence.language, segments, words, advance)


def _split(output: list[int], first_timestamp: int, frames: int) -> tuple[list[_Span], int]:
    """Returns the whole segments, and the frames that they settle. Two timestamps in a row part two segments."""
    times = [token - first_timestamp for token in output]
    starts = [index for index in range(1, len(times)) if times[index - 1] >= 0 and times[index] >= 0]
    if not starts:
        # Without a closing timestamp, the one segment lasts as long as the window.
        end = max(times[1:], default=0)
        return [_Span(range(len(times)), 0, end if end > 0 else frames // FRAMES_PER_EMBEDDING)], frames
    # A lone timestamp at the end says that nothing follows. Otherwise the window's edge has cut the last segment.
    is_complete = times[-2] < 0 <= times[-1]
    edges = [0, *starts, len(times)] if is_complete else [0, *starts]
    spans = [_Span(range(start, stop), times[start], times[stop - 1]) for start, stop in pairwise(edges)]
    return spans, frames if is_complete else max(spans[-1].end, 1) * FRAMES_PER_EMBEDDING


def _group_words(sequence: Sequence, indices: range, vocabulary: Vocabulary) -> list[_WordTokens]:
    assert sequence.language
    has_spaces = sequence.params.translate or sequence.language.code not in _LANGUAGES_WITHOUT_SPACES
    words: list[_WordTokens] = []
    for piece in _pieces(sequence.output, indices, vocabulary):
        is_spoken = any(character.isalnum() for character in piece.text)
        if not words or piece.text[0].isspace() or words[-1].text[-1].isspace() or (is_spoken and not has_spaces):
            words.append(piece)
            continue
        words[-1].text += piece.text
        if is_spoken:
            words[-1].last = piece.last
    return [word for word in words if word.text.strip()]


def _pieces(output: list[int], indices: range, vocabulary: Vocabulary) -> Iterator[_WordTokens]:
    """The shortest runs of tokens that are whole characters. One character may take several tokens."""
    pending: list[int] = []
    text_indices = [index for index in indices if output[index] < vocabulary.end]
    for index in text_indices:
        pending.append(index)
        text = vocabulary.decode([output[each] for each in pending])
        if text and (not text.endswith("\ufffd") or index == text_indices[-1]):
            yield _WordTokens(text, pending[0], index)
            pending = []
