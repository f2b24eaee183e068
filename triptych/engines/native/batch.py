"""A step's work as flat arrays, one row a token."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.engines.native.block_manager import PAGE
from triptych.engines.native.scheduler import Work


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    return send(torch.from_numpy(np.asarray(values, dtype)), device)


def send(values: Tensor, device: torch.device) -> Tensor:
    """With CUDA, the copy does not wait for the work that is queued there."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def filled_in(token_ids: Tensor, chosen: Tensor | None) -> Tensor:
    """With the stand-ins of `Scheduler.anticipate` replaced from `chosen`, the tokens of the step before."""
    return token_ids if chosen is None else token_ids.where(token_ids >= 0, chosen[(~token_ids).clamp_(min=0)])


@dataclass(frozen=True)
class Batch:
    token_ids: np.ndarray
    positions: np.ndarray  # [tokens, axes]
    slots: np.ndarray  # where each token's keys and values go: page * PAGE + offset
    pages: np.ndarray  # every request's pages, end to end
    # One row a work: its first row here, its tokens, its `start`, and where its pages begin. Single tokens come first.
    spans: np.ndarray
    singles: int
    rows: list[int]  # each work's first row, in the scheduler's order
    # Tokens that see each other: their rows here, their request's pages, and how many of its tokens they see.
    whole: tuple[tuple[slice, list[int], int], ...] = ()

    @classmethod
    def of(cls, works: list[Work], axes: int) -> "Batch":
        order = sorted(range(len(works)), key=lambda i: works[i].end - works[i].start > 1)
        ordered = [works[i] for i in order]
        counts, starts, lengths, deltas = np.array(
            [(end - start, start, len(request.pages), request.delta) for request, start, end in ordered]
        ).T
        first_rows, tables = counts.cumsum() - counts, lengths.cumsum() - lengths
        pages = np.fromiter(chain.from_iterable(work.request.pages for work in ordered), np.int64)
        indices = np.arange(counts.sum()) + (starts - first_rows).repeat(counts)

        positions = (indices + deltas.repeat(counts))[:, None].repeat(axes, axis=1)
        for (request, start, end), row in zip(ordered, first_rows, strict=True):
            if request.prompt.positions is not None and start < request.prompt_length:
                given = request.prompt.positions[:, start:end].T
                positions[row : row + len(given)] = given

        return cls(
            token_ids=np.fromiter(chain.from_iterable(work.token_ids for work in ordered), np.int64),
            positions=positions,
            slots=pages[tables.repeat(counts) + indices // PAGE] * PAGE + indices % PAGE,
            pages=pages,
            spans=np.stack((first_rows, counts, starts, tables), axis=1),
            singles=int((counts == 1).sum()),
            rows=first_rows[np.argsort(order)].tolist(),
            whole=tuple(
                (slice(row + max(span.start - start, 0), row + span.stop - start), request.pages, span.stop)
                for (request, start, end), row in zip(ordered, first_rows.tolist(), strict=True)
                for span in request.prompt.bidirectional_spans
                if start < span.stop <= end
            ),
        )

    def as_singles(self) -> "Batch":
        """Each token as a span of its own. That is the same, because keys are stored before any query reads them."""
        first_rows, counts, starts, tables = self.spans.T
        rows = np.arange(len(self.token_ids))
        spans = rows, np.ones_like(rows), rows + (starts - first_rows).repeat(counts), tables.repeat(counts)
        return replace(self, spans=np.stack(spans, axis=1), singles=len(rows))
