"""The input of one step as flat arrays, with a row for each token."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from triptych.engines.native.block_manager import BLOCK_SIZE
from triptych.engines.native.request import StateSlots
from triptych.engines.native.scheduler import Work


def fill_placeholders(token_ids: Tensor, previous_tokens: Tensor | None) -> Tensor:
    """Replaces each placeholder `~row` (see `Scheduler.record_placeholders`) with the previous step's token."""
    if previous_tokens is None:
        return token_ids
    return token_ids.where(token_ids >= 0, previous_tokens[(~token_ids).clamp_(min=0)])


class Segment(NamedTuple):
    """Rows that take a request's recurrent state from one slot to another, or to the same."""

    row: int
    num_tokens: int
    source: int
    target: int


@dataclass(frozen=True)
class Batch:
    token_ids: np.ndarray
    positions: np.ndarray  # [tokens, axes]
    slots: np.ndarray  # where each token's keys and values go: block * BLOCK_SIZE + offset
    block_tables: np.ndarray  # the block tables of all requests, end to end
    # Each work has a span: its first row here, its number of tokens, its `start`, and where its block table begins.
    spans: np.ndarray
    num_decodes: int  # the spans of one token, which come first
    first_rows: list[int]  # each work's first row, in the scheduler's order
    # Each bidirectional span has its rows here, its request's block table, and the number of tokens that it sees.
    bidirectional: tuple[tuple[slice, list[int], int], ...] = ()
    # With recurrent layers, each work is cut into segments at the states that it writes.
    segments: tuple[list[Segment], ...] = ()

    @classmethod
    def of(cls, works: list[Work], axes: int) -> "Batch":
        order = sorted(range(len(works)), key=lambda i: works[i].end - works[i].start > 1)
        ordered = [works[i] for i in order]
        counts, starts, table_lengths, deltas = np.array(
            [(end - start, start, len(request.block_table), request.position_delta) for request, start, end in ordered]
        ).T
        first_rows = counts.cumsum() - counts
        table_starts = table_lengths.cumsum() - table_lengths
        block_tables = np.concatenate([work.request.block_array() for work in ordered])
        # This is each token's index in its sequence.
        indices = np.arange(counts.sum()) + (starts - first_rows).repeat(counts)

        positions = (indices + deltas.repeat(counts))[:, None].repeat(axes, axis=1)
        for (request, start, end), row in zip(ordered, first_rows, strict=True):
            if request.prompt.positions is not None and start < request.prompt_length:
                given = request.prompt.positions[:, start:end].T
                positions[row : row + len(given)] = given

        return cls(
            token_ids=np.fromiter(chain.from_iterable(work.token_ids for work in ordered), np.int64),
            positions=positions,
            slots=block_tables[table_starts.repeat(counts) + indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE,
            block_tables=block_tables,
            spans=np.stack((first_rows, counts, starts, table_starts), axis=1),
            num_decodes=int((counts == 1).sum()),
            first_rows=first_rows[np.argsort(order)].tolist(),
            bidirectional=tuple(
                (slice(row + max(span.start - start, 0), row + span.stop - start), request.block_table, span.stop)
                for (request, start, end), row in zip(ordered, first_rows.tolist(), strict=True)
                for span in request.prompt.bidirectional_spans
                if start < span.stop <= end
            ),
            segments=tuple(
                _segments(request.state, start, row)
                for (request, start, _), row in zip(ordered, first_rows.tolist(), strict=True)
                if request.state
            ),
        )

    def as_decodes(self) -> "Batch":
        """Gives each token its own span. The result is the same, since keys are stored before any query reads them."""
        first_rows, counts, starts, table_starts = self.spans.T
        rows = np.arange(len(self.token_ids))
        spans = rows, np.ones_like(rows), rows + (starts - first_rows).repeat(counts), table_starts.repeat(counts)
        return replace(self, spans=np.stack(spans, axis=1), num_decodes=len(rows))

    def steps_later(self, num_steps: int, is_active: np.ndarray) -> "Batch":
        """The same decoding requests after some steps, without their token ids. Inactive rows become padding."""
        first_rows, counts, starts, table_starts = self.spans.T
        starts = np.where(is_active, starts + num_steps, 0)
        slots = self.block_tables[table_starts + starts // BLOCK_SIZE] * BLOCK_SIZE + starts % BLOCK_SIZE
        spans = np.stack((first_rows, counts, starts, table_starts), axis=1)
        # Past its last token, a row's position could be outside a table of learned positions.
        positions = np.where(is_active[:, None], self.positions + num_steps, 0)
        return replace(self, positions=positions, slots=np.where(is_active, slots, 0), spans=spans)


def _segments(state: StateSlots, start: int, row: int) -> list[Segment]:
    segments = []
    source = state.source
    for end, target in sorted(state.targets.items()):
        segments.append(Segment(row, end - start, source, target))
        row += end - start
        start = end
        source = target
    return segments
