"""Attention over the paged KV cache for one step.

The cache is a tensor a layer, [pages, PAGE, 2 * kv_heads, dim], with the key heads before the value heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.engines.native.batch import Batch, upload
from triptych.engines.native.block_manager import blocks_for
from triptych.models.network import Attend, attend_to_all
from triptych.runtime import kernels

_PREFILL_ROWS = 128


class CpuAttention:
    """Also for Apple's GPUs. Where no kernel reads the pages in place, they are gathered for SDPA."""

    def __init__(self, layers: Sequence[Tensor], batch: Batch) -> None:
        device = layers[0].device
        self._layers, self._slots, self._pages = layers, upload(batch.slots, device), upload(batch.pages, device)
        self._kernels: Any = kernels.on(layers[0])
        self._spans, self._gathered = torch.from_numpy(batch.spans), []
        for row, count, start, table in () if hasattr(self._kernels, "attend") else batch.spans.tolist():
            mask = torch.full((count, start + count), -torch.inf, device=device).triu_(start + 1)
            wanted = self._pages[table : table + blocks_for(start + count)]
            self._gathered.append((slice(row, row + count), wanted, mask))

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        pages, out = self._layers[layer], queries.new_empty(queries.shape)
        pages.flatten(0, 1).index_copy_(0, self._slots, kv)
        if not self._gathered:
            self._kernels.attend(queries, pages, self._spans, self._pages, out)
        for rows, wanted, mask in self._gathered:
            # On a CPU, SDPA is no faster in bfloat16.
            stored = pages.index_select(0, wanted).flatten(0, 1)[None, : mask.shape[1]].float()
            q, (k, v) = queries[None, rows].float().transpose(1, 2), stored.transpose(1, 2).chunk(2, dim=1)
            out[rows] = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)
        return out.flatten(1)


@dataclass(frozen=True)
class GpuAttention:
    """`singles` and `chunks` are blocks as in `kernels.paged`. It reads only tensors, so a graph can capture it."""

    layers: Sequence[Tensor]
    slots: Tensor
    pages: Tensor
    singles: Tensor
    chunks: Tensor | None = None

    @classmethod
    def of(cls, layers: Sequence[Tensor], batch: Batch, group: int) -> "GpuAttention":
        """`group` is the number of query heads to a KV head."""
        size, device = _PREFILL_ROWS // group, layers[0].device
        chunks = [
            (row + done, min(size, count - done), start + done, table)
            for row, count, start, table in batch.spans[batch.singles :].tolist()
            # The last block of a chunk has the most keys, so it starts first.
            for done in reversed(range(0, count, size))
        ]
        slots, pages, singles = (upload(a, device) for a in (batch.slots, batch.pages, batch.spans[: batch.singles]))
        return cls(layers, slots, pages, singles, upload(chunks, device) if chunks else None)

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        from triptych.runtime.kernels.gpu import paged_attention

        pages, out = self.layers[layer], queries.new_empty(queries.shape)
        paged_attention.store(pages, kv, self.slots)
        if count := len(self.singles):
            kv_heads = kv.shape[1] // 2
            rows = max(_power_of_two(queries.shape[1] // kv_heads), 16)
            splits = min(_power_of_two(_programs(queries.device) // (count * kv_heads)), 32)
            paged_attention.attend(queries[:count], pages, self.singles, self.pages, out, rows, splits)
        if self.chunks is not None:
            paged_attention.attend(queries, pages, self.chunks, self.pages, out, _PREFILL_ROWS, 1)
        return out.flatten(1)


class MixedAttention:
    """Causal attention, whose rows are replaced for tokens that also see later ones."""

    def __init__(self, causal: Attend, layers: Sequence[Tensor], batch: Batch) -> None:
        self._causal, self._layers = causal, layers
        self._whole = [(rows, upload(pages, layers[0].device), seen) for rows, pages, seen in batch.whole]

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        out = self._causal(layer, queries, kv)
        for rows, pages, seen in self._whole:
            out[rows] = attend_to_all(queries[rows], self._layers[layer][pages].flatten(0, 1)[:seen])
        return out


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _programs(device: torch.device) -> int:
    """Enough programs to keep the memory busy. A CPU comes here only under Triton's interpreter."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
