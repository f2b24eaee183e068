"""Matches a block's words with the pieces of ink that stand between its spaces, by their widths and order."""

from collections.abc import Iterator

import numpy as np

# A step takes so many pieces and so many words, at a cost beyond that of their widths' mismatch. A word is in several
# pieces if it is hyphenated or widely set, a piece has several words if they touch, and a speck has no word.
_STEPS = ((1, 1, 0.0), (2, 1, 0.6), (3, 1, 1.5), (1, 2, 0.8), (1, 3, 1.6), (1, 0, 0.8))
# Memory grows with the number of pieces times that of words.
_MAX_PAIRS = 4_000_000


def align(piece_widths: np.ndarray, word_widths: np.ndarray) -> list[tuple[range, range]] | None:
    """The pieces and the words of each match, in order. The words' widths are in ems, and the pieces' in any unit.

    It is None if there are too few or too many pieces for them to be these words.
    """
    pieces = len(piece_widths)
    words = len(word_widths)
    if not 0.6 * words <= pieces <= 2 * words or pieces * words > _MAX_PAIRS:
        return None
    piece_ends = np.cumsum([0, *piece_widths]) * word_widths.sum() / piece_widths.sum()
    word_ends = np.cumsum([0, *word_widths])
    # costs[p][w] is the least cost of matching the first p pieces with the first w words.
    costs = [np.r_[0, np.full(words, np.inf)].astype(np.float32)]
    best_steps = np.zeros((pieces + 1, words + 1), np.int8)
    for end in range(1, pieces + 1):
        options = np.full((len(_STEPS), words + 1), np.inf, np.float32)
        for step, (num_pieces, num_words, penalty) in enumerate(_STEPS):
            if num_pieces <= end and num_words <= words:
                starts = slice(words + 1 - num_words)
                ink = piece_ends[end] - piece_ends[end - num_pieces]
                text = word_ends[num_words:] - word_ends[starts]
                mismatch = np.abs(text - ink) / np.sqrt(text + 0.5)
                options[step, num_words:] = costs[end - num_pieces][starts] + mismatch + penalty
        costs.append(options.min(0))
        best_steps[end] = options.argmin(0)
    return list(_trace_back(best_steps))[::-1]


def _trace_back(best_steps: np.ndarray) -> Iterator[tuple[range, range]]:
    piece, word = (size - 1 for size in best_steps.shape)
    while piece:
        num_pieces, num_words, _ = _STEPS[best_steps[piece, word]]
        if num_words:
            yield range(piece - num_pieces, piece), range(word - num_words, word)
        piece -= num_pieces
        word -= num_words
