"""Steps that hold prompts, as CUDA graphs. Launching their kernels one by one can take longer than running them."""

from collections.abc import Sequence
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native import cuda_graphs
from triptych.engines.native.attention import GpuAttention, compact_tables, prefill_spans, tokens_per_span
from triptych.engines.native.batch import Batch, fill_placeholders
from triptych.engines.native.block_manager import blocks_for
from triptych.engines.native.kv_cache import LayerCache
from triptych.engines.native.sizing import Sizing
from triptych.models.moe import Experts
from triptych.models.network import Network, StepInputs, TunedNetwork
from triptych.runtime.kernels.hopper import attention as hopper
from triptych.runtime.kernels.hopper import fp8_cache
from triptych.runtime.rotary import Angles

# A graph cannot split a decoding request's keys among programs, so one with more keys than this would hold it up.
_MAX_DECODE_KEYS = 8192
# A graph has a span for each this many tokens, at least. Empty spans cost a little time.
_TOKENS_PER_SPAN = 16


def has_static_prefill(network: Network) -> TypeGuard[TunedNetwork]:
    """Whether the kernels of a prefill depend only on its number of tokens."""
    if not isinstance(network, TunedNetwork) or network.delta_net_specs or network.has_mtp_layer:
        return False
    return not any(isinstance(layer, Experts) for layer in network.modules())


class PrefillGraphs:
    """Holds a graph for each of several numbers of tokens. A graph starts from the tokens' embeddings."""

    def __init__(self, network: TunedNetwork, kv_caches: Sequence[LayerCache], sizing: Sizing, max_blocks: int) -> None:
        self._network = network
        self._span_tokens = tokens_per_span(kv_caches)
        self._max_running = sizing.max_running
        # Hopper's kernel takes a step's decoding requests sooner than a launch of their own would.
        self._merges_decodes = all(hopper.supports_paged(each.blocks, each.spec) for each in kv_caches)
        # Hopper's kernel reads an FP8 cache through a copy of up to this many blocks. It is 0 if no layer makes one.
        dtype = network.embed_tokens.weight.dtype
        copied = [each.blocks for each in kv_caches if fp8_cache.supports(each.blocks, each.spec, dtype)]
        self._max_copied = min(map(fp8_cache.max_copied_blocks, copied), default=0) // 2 * 2
        tokens = sizing.step_tokens + sizing.step_tokens % 2
        self._sizes = [*(size for size in (32, 64, *range(128, tokens, 128)) if size < tokens), tokens]
        axes = network.position_axes
        # The fields are token ids, positions, slots, decoding spans, prefill spans, the prefills' own block tables, and
        # all block tables. Their lengths are even, which keeps each aligned to 16 bytes.
        widths = [tokens, tokens * axes, tokens, sizing.max_running * 4, self._max_spans(tokens) * 4]
        widths.append(self._max_copied)
        self._tables_offset = sum(widths)
        widths.append(sizing.max_running * max_blocks)
        self._host = torch.zeros(sum(widths), dtype=torch.int64, pin_memory=True)
        self._buffer = torch.zeros_like(self._host, device=kv_caches[0].blocks.device)
        self._fields = [field.numpy() for field in self._host.split(widths)]
        self._copied = torch.cuda.Event()
        self._x = network.embed_tokens.weight.new_zeros(tokens, sizing.media_width)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._inputs: dict[int, StepInputs] = {}

        token_ids, positions, slots, decodes, prefills, prefill_tables, block_tables = self._buffer.split(widths)
        pool = torch.cuda.graph_pool_handle()
        # The largest graph is captured first, so that the smaller ones reuse its memory.
        for size in reversed(self._sizes):
            num_decodes = 0 if self._merges_decodes else size
            spans = decodes.view(-1, 4)[:num_decodes], prefills.view(-1, 4)[: self._max_spans(size)]
            tables = prefill_tables if self._max_copied else None
            attend = GpuAttention(kv_caches, slots[:size], block_tables, *spans, tables, is_padded=True)
            self._inputs[size] = StepInputs(token_ids[:size], positions.view(-1, axes)[:size], attend)
            self._graphs[size] = cuda_graphs.capture(partial(self._forward, size), pool)

    def can_run(self, batch: Batch) -> bool:
        if batch.bidirectional or len(batch.token_ids) > self._sizes[-1]:
            return False
        _, counts, starts, _ = batch.spans.T
        if self._max_copied and sum(map(blocks_for, (starts + counts)[batch.num_decodes :])) >= self._max_copied:
            return False
        num_spans = (-(-counts[self._num_own_decodes(batch) :] // self._span_tokens)).sum()
        fits = num_spans <= self._max_spans(self._size_for(batch))
        return bool(fits and starts[: batch.num_decodes].max(initial=0) <= _MAX_DECODE_KEYS)

    def run(self, batch: Batch, media: list[tuple[Tensor, Tensor]], previous_tokens: Tensor | None) -> Tensor:
        """The result is valid until the next call."""
        self._copied.synchronize()  # The previous step's copy may still be reading the host's buffer.
        # Padding's rows write to block 0, and its spans are empty.
        self._host.numpy()[: self._tables_offset] = 0
        decodes, chunks = np.split(batch.spans, [self._num_own_decodes(batch)])
        prefill_tables = np.empty(0, np.int64)
        if self._max_copied:
            chunks, prefill_tables = compact_tables(chunks, batch.block_tables)
        spans = decodes, np.array(prefill_spans(chunks, self._span_tokens))
        values = batch.token_ids, batch.positions, batch.slots, *spans, prefill_tables, batch.block_tables
        for field, value in zip(self._fields, values, strict=True):
            field[: value.size] = value.ravel()
        used = self._tables_offset + len(batch.block_tables)
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        self._copied.record()

        size = self._size_for(batch)
        text = self._network.embed(fill_placeholders(self._inputs[size].token_ids, previous_tokens))
        self._x[:size, : text.shape[1]] = text
        self._x[:size, text.shape[1] :] = 0
        for rows, embeddings in media:
            self._x[rows] = embeddings.to(self._x.dtype)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[: len(batch.token_ids)]

    def _forward(self, size: int) -> Tensor:
        inputs = self._inputs[size]
        rotary = self._network.loaded_rotary
        return self._network(self._x[:size], Angles(rotary, inputs.positions) if rotary else None, inputs.attend)

    def _size_for(self, batch: Batch) -> int:
        return next(size for size in self._sizes if size >= len(batch.token_ids))

    def _max_spans(self, size: int) -> int:
        decodes = min(size, self._max_running) if self._merges_decodes else 0
        return size // min(self._span_tokens, _TOKENS_PER_SPAN) + 8 + decodes

    def _num_own_decodes(self, batch: Batch) -> int:
        """How many of the batch's spans go to the kernel for decoding."""
        return 0 if self._merges_decodes else batch.num_decodes
