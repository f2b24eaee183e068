"""Decoding steps as CUDA graphs: one launch for a step, in place of hundreds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.attention import GpuAttention
from triptych.engines.native.batch import Batch, fill_placeholders
from triptych.engines.native.kv_cache import LayerCache
from triptych.models.network import Network, StepInputs


class CudaGraphs:
    """Holds a graph for each of several batch sizes. All read one buffer, so a step needs one copy to the GPU."""

    def __init__(self, network: Network, kv_caches: Sequence[LayerCache], max_rows: int, max_blocks: int) -> None:
        axes = network.position_axes
        self.max_rows = max_rows
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 32))
        self._sizes = [size for size in sizes if size < max_rows] + [max_rows]
        # An even length keeps each field aligned to 16 bytes, which Triton specialises on.
        rows = max_rows + max_rows % 2
        # The fields are token ids, positions, slots, spans and block tables. Only the last has no fixed length.
        widths = [rows, rows * axes, rows, rows * 4, rows * max_blocks]
        self._host = torch.zeros(sum(widths), dtype=torch.int64, pin_memory=True)
        self._buffer = torch.zeros_like(self._host, device=kv_caches[0].blocks.device)
        self._tables_offset = sum(widths[:-1])
        self._fields = [field.numpy() for field in self._host.split(widths)]
        self._copied = torch.cuda.Event()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        self._pad()
        self._buffer.copy_(self._host)
        token_ids, positions, slots, spans, block_tables = self._buffer.split(widths)
        pool = torch.cuda.graph_pool_handle()
        # The largest graph is captured first, so that the smaller ones reuse its memory.
        for size in reversed(self._sizes):
            attend = GpuAttention(kv_caches, slots[:size], block_tables, spans.view(-1, 4)[:size])
            inputs = StepInputs(token_ids[:size], positions.view(-1, axes)[:size], attend)
            network.step(inputs)  # Kernels cannot be compiled during a capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = network.step(inputs)
            self._graphs[size] = graph, hidden

    def run(self, batch: Batch, previous_tokens: Tensor | None) -> Tensor:
        """Every span must be one token of text. The result is valid until the next call."""
        count = len(batch.token_ids)
        size = next(size for size in self._sizes if size >= count)
        self._copied.synchronize()  # The previous step's copy may still be reading the host's buffer.
        self._pad()
        values = batch.token_ids, batch.positions, batch.slots, batch.spans, batch.block_tables
        for field, value in zip(self._fields, values, strict=True):
            field[: value.size] = value.ravel()
        used = self._tables_offset + len(batch.block_tables)
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        self._copied.record()
        if previous_tokens is not None:
            self._buffer[:count] = fill_placeholders(self._buffer[:count], previous_tokens)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[:count]

    def _pad(self) -> None:
        """Make every row padding: it writes to block 0 and attends to one stored key, so its values stay finite."""
        self._host.numpy()[: self._tables_offset] = 0
        spans = self._fields[3].reshape(-1, 4)
        spans[:, 0], spans[:, 1] = np.arange(len(spans)), 1
