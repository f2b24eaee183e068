"""A sequence of text and images: its tokens, 2-D positions and mixed mask, and its negative row for guidance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from triptych.types import MediaSpan, Prompt

# The index of an image's first slot, and its rows and columns.
Grid = tuple[int, int, int]


def positions(start: int, stop: int, grids: Sequence[Grid]) -> np.ndarray:
    """[3, tokens]: index, y and x. Text lies on the diagonal, and an image is centred on the stretch that it takes."""
    result = np.tile(np.arange(start, stop), (3, 1))
    for first, rows, columns in grids:
        corner = first + (rows * columns - np.array([[rows], [columns]])) // 2
        result[1:, first - start :][:, : rows * columns] = corner + np.indices((rows, columns)).reshape(2, -1)
    return result


@dataclass(frozen=True)
class TokenSequence:
    """`wished` are the ranges of text that say what to draw."""

    tokens: tuple[int, ...] = ()
    wished: tuple[range, ...] = ()
    media: tuple[MediaSpan, ...] = ()
    grids: tuple[Grid, ...] = ()
    whole: tuple[range, ...] = ()

    def add(self, *tokens: int) -> "TokenSequence":
        return replace(self, tokens=self.tokens + tokens)

    def add_conditioning(self, tokens: Sequence[int]) -> "TokenSequence":
        wished = range(len(self.tokens), len(self.tokens) + len(tokens))
        return replace(self.add(*tokens), wished=(*self.wished, wished))

    def reference(self, key: str, grid: tuple[int, ...], slots: int, marks: tuple[int, int, int]) -> "TokenSequence":
        """From its timestep token to its last slot. `grid` is the VAE's rows and columns, and then SigLIP2's.

        `marks` are the tokens for the timestep, a slot and the separator. SigLIP2's `slots` include its padding.
        """
        timestep, slot, separator = marks
        first = len(self.tokens) + 1
        between = first + grid[0] * grid[1]
        stop = between + 1 + slots
        return replace(
            self.add(timestep, *[slot] * (between - first), separator, *[slot] * slots),
            media=(*self.media, MediaSpan(key, np.r_[first - 1 : between, between + 1 : stop])),
            grids=(*self.grids, (first, grid[0], grid[1]), (between + 1, grid[2], grid[3])),
            whole=(*self.whole, range(first, stop)),
        )

    def negative(self, blank: int) -> "TokenSequence":
        tokens = np.array(self.tokens)
        for wished in self.wished:
            tokens[wished.start : wished.stop] = blank
        return replace(self, tokens=tuple(tokens.tolist()))

    @property
    def first_wish(self) -> int:
        """Up to here, the negative row is the same."""
        return next((wished.start for wished in self.wished if wished), len(self.tokens))

    def prompt(self) -> Prompt:
        return Prompt(
            list(self.tokens), self.media, positions(0, len(self.tokens), self.grids), bidirectional_spans=self.whole
        )
