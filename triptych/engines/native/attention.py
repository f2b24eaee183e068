"""Attention over the paged KV cache for one step, in a class for each kind of device.

The cache has one tensor for each layer, [blocks, BLOCK_SIZE, 2 * kv_heads, dim], with the key heads before the value
heads. Each class first stores the step's keys and values there, and then attends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import blocks_for
from triptych.models.network import Attend, attend_to_all
from triptych.runtime import kernels
from triptych.runtime.devices.transfer import upload

# One GPU program takes this many prefill rows. A row is one token's query for one head.
_PREFILL_ROWS = 128


class TorchAttention:
    """Gathers each request's blocks for SDPA. It runs where no kernel can read them in place, as on Apple's GPUs."""

    def __init__(self, kv_caches: Sequence[Tensor], batch: Batch) -> None:
        device = kv_caches[0].device
        self._kv_caches = kv_caches
        self._slots = upload(batch.slots, device)
        block_tables = upload(batch.block_tables, device)
        self._requests = []
        for row, count, start, table in batch.spans.tolist():
            mask = torch.full((count, start + count), -torch.inf, device=device).triu_(start + 1)
            block_table = block_tables[table : table + blocks_for(start + count)]
            self._requests.append((slice(row, row + count), block_table, mask))

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        kv_cache = self._kv_caches[layer]
        kv_cache.flatten(0, 1).index_copy_(0, self._slots, kv)
        out = queries.new_empty(queries.shape)
        for rows, block_table, mask in self._requests:
            # On a CPU, SDPA is no faster in bfloat16 than in float32.
            stored = kv_cache.index_select(0, block_table).flatten(0, 1)[None, : mask.shape[1]].float()
            q = queries[None, rows].float().transpose(1, 2)
            k, v = stored.transpose(1, 2).chunk(2, dim=1)
            out[rows] = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)
        return out.flatten(1)


class CpuAttention:
    """Reads the blocks in place, with the CPU kernel."""

    def __init__(self, kv_caches: Sequence[Tensor], batch: Batch) -> None:
        device = kv_caches[0].device
        self._kv_caches = kv_caches
        self._slots = upload(batch.slots, device)
        self._block_tables = upload(batch.block_tables, device)
        self._spans = torch.from_numpy(batch.spans)
        self._attend = kernels.on(kv_caches[0]).attend_paged

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        kv_cache = self._kv_caches[layer]
        kv_cache.flatten(0, 1).index_copy_(0, self._slots, kv)
        out = queries.new_empty(queries.shape)
        self._attend(queries, kv_cache, self._spans, self._block_tables, out)
        return out.flatten(1)


@dataclass(frozen=True)
class GpuAttention:
    """Reads the blocks in place, with the Triton kernel. Its inputs are all tensors, so a CUDA graph can capture it."""

    kv_caches: Sequence[Tensor]
    slots: Tensor
    block_tables: Tensor
    decode_spans: Tensor
    prefill_spans: Tensor | None = None

    @classmethod
    def of(cls, kv_caches: Sequence[Tensor], batch: Batch, heads_per_kv_head: int) -> "GpuAttention":
        device = kv_caches[0].device
        span_tokens = _PREFILL_ROWS // heads_per_kv_head
        prefill_spans = [
            (row + offset, min(span_tokens, count - offset), start + offset, table)
            for row, count, start, table in batch.spans[batch.num_decodes :].tolist()
            # A chunk's last span has the most keys, so it starts first.
            for offset in reversed(range(0, count, span_tokens))
        ]
        return cls(
            kv_caches,
            upload(batch.slots, device),
            upload(batch.block_tables, device),
            upload(batch.spans[: batch.num_decodes], device),
            upload(prefill_spans, device) if prefill_spans else None,
        )

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        from triptych.runtime.kernels.gpu import paged_attention

        kv_cache = self.kv_caches[layer]
        out = queries.new_empty(queries.shape)
        paged_attention.store(kv_cache, kv, self.slots)
        count = len(self.decode_spans)
        if count:
            kv_heads = kv.shape[1] // 2
            rows = max(_next_power_of_2(queries.shape[1] // kv_heads), 16)
            splits = min(_next_power_of_2(_wanted_programs(queries.device) // (count * kv_heads)), 32)
            paged_attention.attend(queries[:count], kv_cache, self.decode_spans, self.block_tables, out, rows, splits)
        if self.prefill_spans is not None:
            paged_attention.attend(queries, kv_cache, self.prefill_spans, self.block_tables, out, _PREFILL_ROWS, 1)
        return out.flatten(1)


class MixedAttention:
    """Runs causal attention, and then replaces the rows of bidirectional spans, whose tokens also see later ones."""

    def __init__(self, causal: Attend, kv_caches: Sequence[Tensor], batch: Batch) -> None:
        device = kv_caches[0].device
        self._causal = causal
        self._kv_caches = kv_caches
        self._spans = [(rows, upload(table, device), visible) for rows, table, visible in batch.bidirectional]

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        out = self._causal(layer, queries, kv)
        for rows, block_table, visible in self._spans:
            out[rows] = attend_to_all(queries[rows], self._kv_caches[layer][block_table].flatten(0, 1)[:visible])
        return out


def _next_power_of_2(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _wanted_programs(device: torch.device) -> int:
    """This many programs keep the GPU's memory busy. A CPU comes here only under Triton's interpreter."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
