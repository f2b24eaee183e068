"""Attention over the paged KV cache for one step: gathered pages on a CPU, a fused kernel on a GPU.

The cache is a tensor a layer, [pages, PAGE, 2 * kv_heads, dim], with the key heads before the value heads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.engines.native.batch import Batch, upload
from triptych.engines.native.pages import PAGE, pages_for

# Gather no more than fits a core's L2 cache. This also keeps a long sequence from padding many short ones.
_GATHERED_PAGES = 128
_PREFILL_ROWS = 128


class GatheredAttention:
    def __init__(self, layers: Sequence[Tensor], batch: Batch) -> None:
        self._layers, self._slots = layers, torch.from_numpy(batch.slots)
        groups = [
            *_similar_lengths(batch.spans[: batch.singles]),
            *(span[None] for span in batch.spans[batch.singles :]),
        ]
        self._groups = [self._plan(spans, batch.pages) for spans in groups]
        rows = np.concatenate([(spans[:, :1] + np.arange(spans[0, 1])).ravel() for spans in groups])
        in_order = bool((np.diff(rows) == 1).all())
        self._orders = None if in_order else (torch.from_numpy(rows), torch.from_numpy(rows.argsort()))

    def _plan(self, spans: np.ndarray, pages: np.ndarray) -> tuple[Tensor, Tensor]:
        """The pages to gather, and the mask [sequences, 1, queries, keys]. All spans have one number of queries."""
        _, counts, starts, tables = spans.T[:, :, None]
        last = starts + counts - 1
        # A shorter sequence repeats its last page, under the mask.
        wanted = pages[tables + np.minimum(np.arange(pages_for(last.max() + 1)), last // PAGE)]
        hidden = np.arange(wanted.shape[1] * PAGE) > (starts + np.arange(counts[0, 0]))[:, None, :, None]
        mask = torch.zeros(hidden.shape, dtype=self._layers[0].dtype).masked_fill_(torch.from_numpy(hidden), -torch.inf)
        return torch.from_numpy(wanted.ravel()), mask

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        pages = self._layers[layer]
        pages.flatten(0, 1).index_copy_(0, self._slots, kv)
        if self._orders:
            queries = queries.index_select(0, self._orders[0])
        results, row = [], 0
        for wanted, mask in self._groups:
            sequences, _, count, keys = mask.shape
            k, v = pages.index_select(0, wanted).view(sequences, keys, *kv.shape[1:]).transpose(1, 2).chunk(2, dim=1)
            q = queries[row : row + sequences * count]
            row += sequences * count
            if count == 1:
                # The heads that share a KV head pose as its queries, so that its keys are read once.
                out = F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, mask)
            else:
                out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, mask, enable_gqa=True).transpose(
                    1, 2
                )
            results.append(out.reshape(sequences * count, -1))
        out = results[0] if len(results) == 1 else torch.cat(results)
        return out.index_select(0, self._orders[1]) if self._orders else out


def _similar_lengths(singles: np.ndarray) -> Iterator[np.ndarray]:
    longest_first = singles[np.argsort(-singles[:, 2], kind="stable")]
    while len(longest_first):
        size = max(_GATHERED_PAGES // pages_for(longest_first[0, 2] + 1), 1)
        yield longest_first[:size]
        longest_first = longest_first[size:]


@dataclass(frozen=True)
class FusedAttention:
    """`singles` and `chunks` are blocks as in `kernels.paged`. It reads only tensors, so a graph can capture it."""

    layers: Sequence[Tensor]
    slots: Tensor
    pages: Tensor
    singles: Tensor
    chunks: Tensor | None = None

    @classmethod
    def of(cls, layers: Sequence[Tensor], batch: Batch, group: int) -> "FusedAttention":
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
        from triptych.kernels import paged

        pages, out = self.layers[layer], queries.new_empty(queries.shape)
        paged.store(pages, kv, self.slots)
        if count := len(self.singles):
            kv_heads = kv.shape[1] // 2
            rows = max(_power_of_two(queries.shape[1] // kv_heads), 16)
            splits = min(_power_of_two(_programs(queries.device) // (count * kv_heads)), 32)
            paged.attend(queries[:count], pages, self.singles, self.pages, out, rows, splits)
        if self.chunks is not None:
            paged.attend(queries, pages, self.chunks, self.pages, out, _PREFILL_ROWS, 1)
        return out.flatten(1)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _programs(device: torch.device) -> int:
    """Enough programs to keep the memory busy. A CPU comes here only under Triton's interpreter."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
