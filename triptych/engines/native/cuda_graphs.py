"""Decoding steps as CUDA graphs: one launch a step in place of hundreds."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.attention import GpuAttention
from triptych.engines.native.batch import Batch, filled_in
from triptych.models.network import Attend

# (token ids, positions, attention) to hidden states.
Step = Callable[[Tensor, Tensor, Attend], Tensor]


class DecodeGraphs:
    """One graph for each of several batch sizes. All read one buffer, so that a step needs one copy to the GPU."""

    def __init__(self, step: Step, layers: Sequence[Tensor], most_rows: int, max_pages: int, axes: int) -> None:
        self.most_rows = most_rows
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most_rows, 32))
        self._sizes = [size for size in sizes if size < most_rows] + [most_rows]
        # An even length keeps each field aligned to 16 bytes, which Triton specialises on.
        rows = most_rows + most_rows % 2
        widths = [rows, rows * axes, rows, rows * 4, rows * max_pages]
        self._host = torch.zeros(sum(widths), dtype=torch.int64, pin_memory=True)
        self._buffer = torch.zeros_like(self._host, device=layers[0].device)
        self._fixed = sum(widths[:-1])
        self._fields = [field.numpy() for field in self._host.split(widths)]
        self._copied = torch.cuda.Event()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        self._pad()
        self._buffer.copy_(self._host)
        token_ids, positions, slots, spans, pages = self._buffer.split(widths)
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the smaller graphs reuse its memory.
        for size in reversed(self._sizes):
            attend = GpuAttention(layers, slots[:size], pages, spans.view(-1, 4)[:size])
            inputs = token_ids[:size], positions.view(-1, axes)[:size], attend
            step(*inputs)  # Kernels cannot be compiled during a capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = step(*inputs)
            self._graphs[size] = graph, hidden

    def run(self, batch: Batch, chosen: Tensor | None) -> Tensor:
        """Every span must be one token of text. The result lasts until the next call."""
        count = len(batch.token_ids)
        size = next(size for size in self._sizes if size >= count)
        self._copied.synchronize()
        self._pad()
        values = batch.token_ids, batch.positions, batch.slots, batch.spans, batch.pages
        for field, value in zip(self._fields, values, strict=True):
            field[: value.size] = value.ravel()
        used = self._fixed + len(batch.pages)
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        self._copied.record()
        if chosen is not None:
            self._buffer[:count] = filled_in(self._buffer[:count], chosen)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[:count]

    def _pad(self) -> None:
        """Make every row padding: it writes to page 0 and attends to one stored key, so its values stay finite."""
        self._host.numpy()[: self._fixed] = 0
        spans = self._fields[3].reshape(-1, 4)
        spans[:, 0], spans[:, 1] = np.arange(len(spans)), 1
