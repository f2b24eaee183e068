"""Attention over the paged KV cache for one step, in a class for each kind of device.

Each class first stores the step's keys and values in the cache, and then attends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import blocks_for
from triptych.engines.native.kv_cache import LayerCache
from triptych.models.network import Attend, attend_to_all
from triptych.runtime import kernels
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.devices.transfer import upload
from triptych.runtime.fp8 import FP8
from triptych.runtime.kernels.hopper import attention as hopper
from triptych.runtime.kernels.hopper import fp8_cache

# One GPU program takes this many prefill rows. A row is one token's query for one head.
_PREFILL_ROWS = 128


class TorchAttention:
    """Gathers each request's blocks for SDPA. It runs where no kernel can read them in place, as on Apple's GPUs."""

    def __init__(self, kv_caches: Sequence[LayerCache], batch: Batch) -> None:
        device = kv_caches[0].blocks.device
        self._kv_caches = kv_caches
        self._slots = upload(batch.slots, device)
        block_tables = upload(batch.block_tables, device)
        specs_by_window = {each.spec.window: each.spec for each in kv_caches}
        self._requests = []
        for row, count, start, table in batch.spans.tolist():
            end = start + count
            masks = {window: spec.visible(range(start, end), end, device) for window, spec in specs_by_window.items()}
            self._requests.append((slice(row, row + count), block_tables[table : table + blocks_for(end)], end, masks))

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        kv_cache = self._kv_caches[layer]
        kv_cache.store(self._slots, kv)
        spec = kv_cache.spec
        out = queries.new_empty(queries.shape)
        for rows, block_table, end, masks in self._requests:
            out[rows] = spec.attend(queries[rows], kv_cache.read(block_table, end), masks[spec.window])
        return out.flatten(1)


class CpuAttention:
    """Reads the blocks in place, with the CPU kernel."""

    def __init__(self, kv_caches: Sequence[LayerCache], batch: Batch) -> None:
        device = kv_caches[0].blocks.device
        self._kv_caches = kv_caches
        self._slots = upload(batch.slots, device)
        self._block_tables = upload(batch.block_tables, device)
        self._spans = torch.from_numpy(batch.spans)
        self._attend = kernels.on(kv_caches[0].blocks).attend_paged

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        kv_cache = self._kv_caches[layer]
        kv_cache.store(self._slots, kv)
        out = queries.new_empty(queries.shape)
        self._attend(queries, kv_cache.blocks, kv_cache.spec, self._spans, self._block_tables, out)
        return out.flatten(1)


@dataclass(frozen=True)
class GpuAttention:
    """Reads the blocks in place, with a GPU's kernels. Its inputs are all tensors, so a CUDA graph can capture it."""

    kv_caches: Sequence[LayerCache]
    slots: Tensor
    block_tables: Tensor
    decode_spans: Tensor
    prefill_spans: Tensor | None = None
    # With a cache in FP8, the prefill spans have block tables of their own. See `compact_tables`.
    prefill_tables: Tensor | None = None
    # Whether some spans may be empty, and some rows in no span, as in a CUDA graph of a prefill.
    is_padded: bool = False

    @classmethod
    def of(cls, kv_caches: Sequence[LayerCache], batch: Batch) -> "GpuAttention":
        device = kv_caches[0].blocks.device
        chunks = batch.spans[batch.num_decodes :]
        prefill_tables = None
        if len(chunks) and kv_caches[0].blocks.dtype == FP8:
            chunks, tables = compact_tables(chunks, batch.block_tables)
            prefill_tables = upload(tables, device)
        spans = prefill_spans(chunks, tokens_per_span(kv_caches))
        return cls(
            kv_caches,
            upload(batch.slots, device),
            upload(batch.block_tables, device),
            upload(batch.spans[: batch.num_decodes], device),
            upload(spans, device) if spans else None,
            prefill_tables,
        )

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        from triptych.runtime.kernels.gpu import paged_attention

        blocks, spec, _ = self.kv_caches[layer]
        # Padding's keys and values go to block 0, which must stay finite.
        out = queries.new_zeros(queries.shape) if self.is_padded else queries.new_empty(queries.shape)
        if spec.kv_source is None:
            paged_attention.store(blocks, kv, self.slots)
        if count := len(self.decode_spans):
            self._attend_decodes(queries[:count], blocks, spec, out)
        if self.prefill_spans is not None:
            self._attend_prefills(queries, blocks, spec, self.prefill_spans, out)
        return out.flatten(1)

    def _attend_decodes(self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, out: Tensor) -> None:
        from triptych.runtime.kernels.gpu import paged_attention

        splits = 1
        if not self.is_padded:
            splits = min(_next_power_of_2(_wanted_programs(queries.device) // (len(queries) * spec.kv_heads)), 32)
        if fp8_cache.supports(blocks, spec, queries.dtype):
            fp8_cache.attend_decodes(queries, blocks, spec, self.decode_spans, self.block_tables, out, splits)
        else:
            rows = max(_next_power_of_2(spec.heads // spec.kv_heads), 16)
            paged_attention.attend(queries, blocks, spec, self.decode_spans, self.block_tables, out, rows, splits)

    def _attend_prefills(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, spans: Tensor, out: Tensor
    ) -> None:
        from triptych.runtime.kernels.gpu import paged_attention

        tables = self.block_tables if self.prefill_tables is None else self.prefill_tables
        copy_fits = len(tables) <= fp8_cache.max_copied_blocks(blocks)
        if hopper.can_read(queries) and hopper.supports_paged(blocks, spec):
            hopper.attend_paged(queries, blocks, spec, spans, tables, out)
        elif hopper.can_read(queries) and fp8_cache.supports(blocks, spec, queries.dtype) and copy_fits:
            fp8_cache.attend_prefills(queries, blocks, spec, spans, tables, out)
        else:
            paged_attention.attend(queries, blocks, spec, spans, tables, out, _PREFILL_ROWS, 1)


class MixedAttention:
    """Runs causal attention, and then replaces the rows of bidirectional spans, whose tokens also see later ones."""

    def __init__(self, causal: Attend, kv_caches: Sequence[LayerCache], batch: Batch) -> None:
        device = kv_caches[0].blocks.device
        self._causal = causal
        self._kv_caches = kv_caches
        self._spans = [(rows, upload(table, device), end) for rows, table, end in batch.bidirectional]

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        out = self._causal(layer, queries, kv)
        kv_cache = self._kv_caches[layer]
        spec = kv_cache.spec
        for rows, block_table, end in self._spans if spec.bidirectional else ():
            stored = kv_cache.read(block_table, end).to(queries.dtype)
            if spec.window or spec.soft_cap or spec.sinks is not None:
                count = rows.stop - rows.start
                if spec.window:
                    # Plain attention holds all its scores at once, so it gets only the keys in the span's windows.
                    stored = stored[-(count + spec.window - 1) :]
                visible = spec.visible(range(len(stored) - count, len(stored)), len(stored), out.device, causal=False)
                out[rows] = spec.attend(queries[rows], stored, visible).flatten(1)
            else:
                out[rows] = attend_to_all(queries[rows], stored, spec.scale)
        return out


def tokens_per_span(kv_caches: Sequence[LayerCache]) -> int:
    return _PREFILL_ROWS // max(each.spec.heads // each.spec.kv_heads for each in kv_caches)


def compact_tables(chunks: np.ndarray, block_tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists block 0, and then the blocks that some of `Batch.spans` read. Returns those spans in terms of that list."""
    tables = [block_tables[table : table + blocks_for(start + count)] for _, count, start, table in chunks.tolist()]
    table_starts = np.cumsum([1, *map(len, tables)])[:-1]
    return np.column_stack((chunks[:, :3], table_starts)), np.concatenate([[0], *tables])


def prefill_spans(chunks: np.ndarray, span_tokens: int) -> list[tuple[int, int, int, int]]:
    """Cuts some of `Batch.spans` into the spans of a GPU's kernel. Those with the most keys start first."""
    spans = [
        (row + offset, min(span_tokens, count - offset), start + offset, table)
        for row, count, start, table in chunks.tolist()
        for offset in range(0, count, span_tokens)
    ]
    return sorted(spans, key=lambda span: span[2], reverse=True)


def _next_power_of_2(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _wanted_programs(device: torch.device) -> int:
    """This many programs keep the GPU's memory busy. A CPU comes here only under Triton's interpreter."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
