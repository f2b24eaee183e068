"""Decoding steps as CUDA graphs: one launch for a step, in place of hundreds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.attention import GpuAttention
from triptych.engines.native.batch import Batch, fill_placeholders
from triptych.engines.native.kv_cache import LayerCache
from triptych.engines.native.recurrence import GpuRecurrence, LayerState, row_runs, row_targets
from triptych.models.network import Network, StepInputs
from triptych.runtime.devices.transfer import upload


class CudaGraphs:
    """Holds a graph for each of several batch sizes. All read one buffer, so a step needs one copy to the GPU."""

    def __init__(
        self,
        network: Network,
        kv_caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_rows: int,
        max_blocks: int,
    ) -> None:
        axes = network.position_axes
        self.max_rows = max_rows
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 32))
        self._sizes = [size for size in sizes if size < max_rows] + [max_rows]
        # An even length keeps each field aligned to 16 bytes, which Triton specialises on.
        rows = max_rows + max_rows % 2
        # The fields are token ids, positions, slots, spans, the recurrent layers' runs and targets, and block tables.
        # Only the last has no fixed length.
        widths = [rows, rows * axes, rows, rows * 4, rows * 3, rows, rows * max_blocks]
        self._host = torch.zeros(sum(widths), dtype=torch.int64, pin_memory=True)
        self._buffer = torch.zeros_like(self._host, device=kv_caches[0].blocks.device)
        self._tables_offset = sum(widths[:-1])
        self._field_starts = np.cumsum(widths[:-2])
        self._copied = torch.cuda.Event()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._mtp_graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # by size and `keys_only`

        self._pad(self._host.numpy()[: self._tables_offset])
        self._buffer.copy_(self._host)
        token_ids, positions, slots, spans, runs, targets, block_tables = self._buffer.split(widths)
        pool = torch.cuda.graph_pool_handle()

        def store(layer: int, kv: Tensor) -> None:
            kv_caches[layer].store(slots[: len(kv)], kv)

        # The largest graph is captured first, so that the smaller ones reuse its memory.
        for size in reversed(self._sizes):
            attend = GpuAttention(kv_caches, slots[:size], block_tables, spans.view(-1, 4)[:size])
            recur = GpuRecurrence(states, [runs.view(-1, 3)[:size]], targets) if states else None
            inputs = StepInputs(token_ids[:size], positions.view(-1, axes)[:size], attend, recur=recur, store=store)
            self._graphs[size] = graph, hidden = capture(partial(network.step, inputs), pool)
            if network.has_mtp_layer:
                graph.replay()  # This gives `hidden` finite values, from which the MTP layer stores padding's keys.
                for keys_only in (False, True):
                    mtp_step = partial(network.mtp_step, inputs, hidden, keys_only)
                    self._mtp_graphs[size, keys_only] = capture(mtp_step, pool)

    def run(self, batch: Batch, previous_tokens: Tensor | None) -> Tensor:
        """Every span must be one token of text. The result is valid until the next call."""
        count = len(batch.token_ids)
        self._copied.synchronize()  # The previous step's copy may still be reading the host's buffer.
        used = self._tables_offset + len(batch.block_tables)
        host = self._host.numpy()
        self._fill(host[: self._tables_offset], batch)
        host[self._tables_offset : used] = batch.block_tables
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        self._copied.record()
        if previous_tokens is not None:
            self._buffer[:count] = fill_placeholders(self._buffer[:count], previous_tokens)
        graph, hidden = self._graphs[self._size_for(count)]
        graph.replay()
        return hidden[:count]

    def upload_later_steps(self, batches: list[Batch]) -> Tensor:
        """Returns a row of inputs for `run_later_step` for each batch. All keep the block tables of the last `run`."""
        inputs = np.empty((len(batches), self._tables_offset), np.int64)
        for row, batch in zip(inputs, batches, strict=True):
            self._fill(row, batch)
        return upload(inputs, self._buffer.device)

    def run_later_step(self, inputs: Tensor, token_ids: Tensor) -> Tensor:
        """Unlike `run`, this never waits for the GPU."""
        count = len(token_ids)
        self._buffer[: self._tables_offset] = inputs
        self._buffer[:count] = token_ids
        graph, hidden = self._graphs[self._size_for(count)]
        graph.replay()
        return hidden[:count]

    def run_mtp(self, next_ids: Tensor, keys_only: bool) -> Tensor:
        """`Network.mtp_step` for the batch that has just run."""
        count = len(next_ids)
        self._buffer[:count] = next_ids
        graph, hidden = self._mtp_graphs[self._size_for(count), keys_only]
        graph.replay()
        return hidden[:count]

    def _size_for(self, count: int) -> int:
        return next(size for size in self._sizes if size >= count)

    def _fill(self, inputs: np.ndarray, batch: Batch) -> None:
        """Writes all the fields but the block tables."""
        self._pad(inputs)
        values = batch.token_ids, batch.positions, batch.slots, batch.spans, row_runs(batch), row_targets(batch)
        for start, value in zip((0, *self._field_starts), values, strict=True):
            inputs[start : start + value.size] = value.ravel()

    def _pad(self, inputs: np.ndarray) -> None:
        """Make every row padding: it writes to block 0 and attends to one stored key, so its values stay finite.

        In a recurrent layer, it starts from the zeros of slot 0, and writes no state.
        """
        inputs[:] = 0
        spans, runs, targets = self._field_starts[2:]
        for table in (inputs[spans:runs].reshape(-1, 4), inputs[runs:targets].reshape(-1, 3)):
            # Spans and runs both begin with a first row and a number of tokens.
            table[:, 0] = np.arange(len(table))
            table[:, 1] = 1


def capture(step: Callable[[], Tensor], pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    step()  # Kernels cannot be compiled during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = step()
    return graph, result
