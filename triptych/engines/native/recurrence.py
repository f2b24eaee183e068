"""The recurrent layers' part of one step, in a class for each kind of device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import Batch, Segment
from triptych.runtime.delta_net import DeltaNetSpec, DeltaNetState
from triptych.runtime.devices.transfer import upload

if TYPE_CHECKING:
    from triptych.runtime.kernels.gpu.delta_net import Chunks

# Longer segments go to the chunked kernels, which need several launches.
_MAX_RECURRENT_TOKENS = 32


class LayerState(NamedTuple):
    spec: DeltaNetSpec
    state: DeltaNetState


@dataclass(frozen=True)
class TorchRecurrence:
    layers: Sequence[LayerState]
    batch: Batch

    def __call__(self, layer: int, qkvz: Tensor, ba: Tensor) -> Tensor:
        spec, state = self.layers[layer]
        out = qkvz.new_empty(len(qkvz), spec.value_heads * spec.value_dim)
        for segments in self.batch.segments:
            for row, count, source, target in segments:
                rows = slice(row, row + count)
                out[rows] = spec.advance(qkvz[rows], ba[rows], state, source, target)
        return out


@dataclass(frozen=True)
class GpuRecurrence:
    """A pass has at most one piece of each request, because a piece starts from the state that the last one leaves.

    A pass is either runs for the recurrent kernel, or `Chunks`. A CUDA graph can capture the first kind.
    """

    layers: Sequence[LayerState]
    passes: Sequence["Tensor | Chunks"]
    targets: Tensor  # for each row, the slot that gets the state after it, or 0

    @classmethod
    def of(cls, layers: Sequence[LayerState], batch: Batch, use_chunks: bool) -> "GpuRecurrence":
        device = layers[0].state.conv.device
        # Passes of even number are chunked, and the others recurrent. Most steps need only the first two.
        pieces: dict[int, list[Segment]] = {}
        for segments in batch.segments:
            number = -1
            for segment in segments:
                if use_chunks and segment.num_tokens > _MAX_RECURRENT_TOKENS:
                    number += 2 - number % 2
                    pieces.setdefault(number, []).append(segment)
                elif number > 0 and number % 2:
                    run = pieces[number][-1]
                    pieces[number][-1] = run._replace(num_tokens=run.num_tokens + segment.num_tokens)
                else:
                    number = max(number + 1, 1)
                    pieces.setdefault(number, []).append(segment)
        passes = [
            upload([run[:3] for run in each], device) if number % 2 else _pack(each, layers[0].spec.taps, device)
            for number, each in sorted(pieces.items())
        ]
        return cls(layers, passes, upload(row_targets(batch), device))

    def __call__(self, layer: int, qkvz: Tensor, ba: Tensor) -> Tensor:
        from triptych.runtime.kernels.gpu import delta_net

        spec, state = self.layers[layer]
        out = qkvz.new_empty(len(qkvz), spec.value_heads * spec.value_dim)
        for each in self.passes:
            if isinstance(each, Tensor):
                delta_net.recurrent(spec, qkvz, ba, state, each, self.targets, out)
            else:
                delta_net.chunked(spec, qkvz, ba, state, each, out)
        return out


def row_targets(batch: Batch) -> np.ndarray:
    targets = np.zeros(len(batch.token_ids), np.int64)
    for segments in batch.segments:
        for row, count, _, target in segments:
            targets[row + count - 1] = target
    return targets


def row_runs(batch: Batch) -> np.ndarray:
    """A run for each row, as a CUDA graph needs. A request's first row runs all its tokens, and its others none."""
    runs = np.zeros((len(batch.token_ids), 3), np.int64)
    for segments in batch.segments:
        first = segments[0]
        runs[first.row] = first.row, sum(segment.num_tokens for segment in segments), first.source
    return runs


def _pack(segments: list[Segment], taps: int, device: torch.device) -> "Chunks":
    from triptych.runtime.kernels.gpu.delta_net import TILE_TOKENS, Chunks

    first_rows, counts, sources, targets = np.array(segments).T.copy()
    offsets = np.concatenate(([0], counts.cumsum()))
    indices = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
    rows = first_rows.repeat(counts) + indices
    tiles = [(piece, tile) for piece, count in enumerate(counts) for tile in range(-(-count // TILE_TOKENS))]
    return Chunks(
        tokens=upload(np.stack((rows, indices, sources.repeat(counts)), axis=1), device),
        rows=upload(rows, device),
        offsets=upload(offsets, device),
        tiles=upload(tiles, device),
        sources=upload(sources, device),
        targets=upload(targets, device),
        last_rows=upload((first_rows + counts)[:, None, None] + np.arange(1 - taps, 0), device),
    )
