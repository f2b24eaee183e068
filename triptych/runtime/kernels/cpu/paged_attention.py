"""Paged attention for a CPU: writing to the KV cache, and causal attention in float32 that reads it in place.

A span is one request's tokens in the batch, as four integers: its first row, its number of tokens (which may be 0),
the first token's index in its sequence, and where its block table starts in `block_tables`.

A task takes some of a span's queries that share a KV head, and a range of its keys. For each query it leaves a
partial result of `dim + 2` floats: the weighted values, the highest score, and the sum of the weights. A query's
partial results are merged at the end, as in FlashDecoding. All addresses and strides here are in bytes.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.kernels.cpu.float_matmul import COLUMNS, LANES, ROWS, matmul_tile, transpose
from triptych.runtime.kernels.cpu.intrinsics import (
    LIKE,
    OPTIONS,
    address,
    aligned,
    exp_below_zero,
    f32,
    fill,
    from_f32,
    keep_alive,
    pointer,
    prefetch,
    row_max,
    to_f32,
    wide_vectors,
)
from triptych.runtime.kernels.cpu.openmp import (
    KERNEL_SIGNATURE,
    Call,
    as_bits,
    barrier,
    call,
    from_bits,
    next_task,
    run,
    shared_buffer,
    thread_range,
)

# A task has up to this many queries, and converts this many keys to float32 at a time.
_QUERIES, _KEYS = 96, 64
# A span of few tokens would give too few tasks, so its keys are split among several.
_FEW_TOKENS, _SPLITS = 16, 4
_NO_WINDOW = 2**40


@cache
def _store_kernel() -> Any:
    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        source = pointer(args[1], np.uint8(0))
        target = pointer(args[2], np.uint8(0))
        slots = pointer(args[3], np.int64(0))
        stride = args[4]
        size = args[5]
        for row in thread_range(args[0]):
            slot = slots[row]
            for i in range(size):
                target[slot * size + i] = source[row * stride + i]

    return kernel


def store_call(kv: Tensor, cache: Tensor, slots: Tensor) -> Call:
    return call(_store_kernel(), len(kv), kv, cache, slots, kv.stride(0) * kv.itemsize, kv[0].nbytes)


@cache
def _attend_kernel(heads: int, kv_heads: int, dim: int, block_size: int, dtype: torch.dtype) -> Any:
    """The sizes are compiled in as constants, so that the inner loops unroll."""
    group = heads // kv_heads
    like, size = LIKE[dtype], dtype.itemsize
    slot_bytes = 2 * kv_heads * dim * size
    padded_dim = -(-dim // COLUMNS) * COLUMNS

    @cfunc(KERNEL_SIGNATURE, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        num_spans = args[0]
        scale = f32(from_bits(args[7]))
        window = args[8]
        soft_cap = f32(from_bits(args[9]))
        sinks_at = args[10]
        spans = pointer(args[4], np.int64(0))
        first_task, first_partial = _plan_tasks(spans, num_spans, heads, kv_heads)
        partials, memory = shared_buffer(args, 4 * first_partial[num_spans] * (dim + 2))
        q, result = aligned(_QUERIES * dim, f32), aligned(_QUERIES * padded_dim, f32)
        keys, values = aligned(dim * _KEYS, f32), aligned(_KEYS * padded_dim, f32)
        scores = aligned(ROWS * _KEYS, f32)
        peaks, totals = np.empty(_QUERIES, f32), np.empty(_QUERIES, f32)
        fill(address(values, 0), len(values), 0)
        span = 0
        task = next_task(args)
        while task < first_task[num_spans]:
            while task >= first_task[span + 1]:
                span += 1
            row, tokens, start, table = spans[4 * span], spans[4 * span + 1], spans[4 * span + 2], spans[4 * span + 3]
            splits = _num_splits(tokens)
            # Tasks count backwards, because later queries have more keys.
            number = first_task[span + 1] - 1 - task
            kv_head = number % kv_heads
            split = number // kv_heads % splits
            # Query n belongs to token n // group, and to head n % group of those that share this KV head.
            first = number // kv_heads // splits * _QUERIES
            num_queries = min(tokens * group - first, _QUERIES)
            last_key = start + (first + num_queries - 1) // group
            for n in range(num_queries):
                at = (row + (first + n) // group) * args[6] + (kv_head * group + (first + n) % group) * dim
                source = pointer(args[1] + size * at, like)
                target = pointer(address(q, n * dim), f32(0))
                for i in range(dim):
                    target[i] = to_f32(source[i]) * scale
                peaks[n], totals[n] = -1e30, 0
                if sinks_at and not split:
                    peaks[n], totals[n] = pointer(sinks_at, f32(0))[kv_head * group + (first + n) % group], 1
            fill(address(result, 0), num_queries * padded_dim, 0)

            block_table = pointer(args[5] + 8 * table, np.int64(0))
            head_at = args[2] + size * kv_head * dim
            first_round = max(start + first // group + 1 - window, 0) // _KEYS
            rounds = last_key // _KEYS + 1 - first_round
            for round_ in range(first_round + rounds * split // splits, first_round + rounds * (split + 1) // splits):
                key = round_ * _KEYS
                for lane in range(0, _KEYS, LANES):
                    here = head_at + slot_bytes * _slot(block_table, key + lane, last_key, block_size)
                    later = head_at + slot_bytes * _slot(block_table, key + lane + _KEYS, last_key, block_size)
                    transpose(here, slot_bytes, dim, address(keys, lane), 4 * _KEYS, like, size)
                    _load_values(here, later, slot_bytes, address(values, lane * padded_dim), dim, like, size)
                # What another request left in the block gets no weight, but it may not be finite.
                for n in range(last_key + 1 - key, _KEYS):
                    fill(address(values, n * padded_dim), dim, 0)
                for top in range(max((key - start) * group - first, 0), num_queries, ROWS):
                    rows = min(num_queries - top, ROWS)
                    _matmul(address(scores, 0), address(q, top * dim), address(keys, 0), rows, dim, _KEYS, False)
                    for n in range(top, top + rows):
                        visible = start + (first + n) // group + 1 - key
                        scores_at, result_at = address(scores, (n - top) * _KEYS), address(result, n * padded_dim)
                        _cap_and_mask(scores_at, soft_cap, visible - window, visible)
                        peaks[n], totals[n] = _online_softmax(scores_at, peaks[n], totals[n], result_at, padded_dim)
                    result_at = address(result, top * padded_dim)
                    _matmul(result_at, address(scores, 0), address(values, 0), rows, _KEYS, padded_dim, True)

            for n in range(num_queries):
                query = (first + n) // group * heads + kv_head * group + (first + n) % group
                partial_at = partials + 4 * (first_partial[span] + query * splits + split) * (dim + 2)
                _store_partial(partial_at, address(result, n * padded_dim), peaks[n], totals[n], dim)
            task = next_task(args)
        barrier()
        for span in range(num_spans):
            row, tokens = spans[4 * span], spans[4 * span + 1]
            for query in thread_range(tokens * heads):
                partial_at = partials + 4 * (first_partial[span] + query * _num_splits(tokens)) * (dim + 2)
                out = pointer(args[3] + size * (row * heads + query) * dim, like)
                _merge_partials(partial_at, _num_splits(tokens), out, dim, like)
        barrier()
        keep_alive((memory, q, result, scores, keys, values))

    return kernel


@njit(inline="always")
def _num_splits(tokens: int) -> int:
    return _SPLITS if tokens <= _FEW_TOKENS else 1


@njit(inline="always")
def _plan_tasks(spans: Any, num_spans: int, heads: int, kv_heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each span's first task and first partial result. The last entries are the totals."""
    first_task = np.zeros(num_spans + 1, np.int64)
    first_partial = np.zeros(num_spans + 1, np.int64)
    for span in range(num_spans):
        tokens = spans[4 * span + 1]
        query_tiles = -(-tokens * (heads // kv_heads) // _QUERIES)
        first_task[span + 1] = first_task[span] + query_tiles * kv_heads * _num_splits(tokens)
        first_partial[span + 1] = first_partial[span] + tokens * heads * _num_splits(tokens)
    return first_task, first_partial


@njit(inline="always")
def _slot(block_table: Any, key: int, last_key: int, block_size: int) -> Any:
    """A key past the last block maps into that block again, so that it can always be read."""
    return block_table[min(key, last_key) // block_size] * block_size + key % block_size


@njit(inline="always")
def _load_values(here: int, later: int, slot_bytes: int, values_at: int, dim: int, like: Any, size: int) -> None:
    """Converts a head's values in the LANES slots at `here`, and prefetches its keys and values in those at `later`."""
    padded_dim = -(-dim // COLUMNS) * COLUMNS
    for n in range(LANES):
        _prefetch_bytes(later + n * slot_bytes, size * dim)
        _prefetch_bytes(later + n * slot_bytes + slot_bytes // 2, size * dim)
        source = pointer(here + n * slot_bytes + slot_bytes // 2, like)
        target = pointer(values_at + 4 * n * padded_dim, f32(0))
        for i in range(dim):
            target[i] = to_f32(source[i])


@njit(inline="always")
def _prefetch_bytes(at: int, size: int) -> None:
    """Blocks lie anywhere in the cache, so the hardware cannot guess what is read next."""
    for line in range(0, size, 64):
        prefetch(at + line)


@njit(inline="always")
def _matmul(c: int, a: int, b: int, rows: int, depth: int, columns: int, add: bool) -> None:
    """c = a @ b, or with `add` c += a @ b. All are contiguous: `a` is [rows, depth], and `b` is [depth, columns]."""
    for i in range(0, columns, COLUMNS):
        matmul_tile((c + 4 * i, 4 * columns), (a, 4 * depth), (b + 4 * i, 4 * columns), rows, depth, add)


@njit(inline="always")
def _cap_and_mask(scores_at: int, soft_cap: Any, first: int, end: int) -> None:
    """Only the keys from `first` to before `end` are visible. Either may lie outside these scores."""
    if soft_cap:
        scores = pointer(scores_at, f32(0))
        for i in range(_KEYS):
            scores[i] = soft_cap * math.tanh(scores[i] / soft_cap)
    if first > 0:
        fill(scores_at, min(first, _KEYS), -1e30)
    if end < _KEYS:
        fill(scores_at + 4 * end, _KEYS - end, -1e30)


@njit(inline="always")
def _online_softmax(scores_at: int, peak: Any, total: Any, result_at: int, width: int) -> tuple[Any, Any]:
    """Turns a query's next scores into weights. Returns its highest score and the sum of its weights so far."""
    scores = pointer(scores_at, f32(0))
    result = pointer(result_at, f32(0))
    highest = row_max(scores_at, _KEYS)
    if highest > peak:
        decay = exp_below_zero(peak - highest)
        peak = highest
        total = total * decay
        for i in range(width):
            result[i] *= decay
    mass = f32(0)
    for i in range(_KEYS):
        scores[i] = exp_below_zero(scores[i] - peak)
        mass += scores[i]
    return peak, total + mass


@njit(inline="always")
def _store_partial(partial_at: int, result_at: int, peak: Any, total: Any, dim: int) -> None:
    partial = pointer(partial_at, f32(0))
    result = pointer(result_at, f32(0))
    for i in range(dim):
        partial[i] = result[i]
    partial[dim] = peak
    partial[dim + 1] = total


@njit(inline="always")
def _merge_partials(partials_at: int, count: int, out: Any, dim: int, like: Any) -> None:
    """The first partial result is overwritten with the sum."""
    partials = pointer(partials_at, f32(0))
    peak = f32(-1e30)
    total = f32(0)
    for at in range(0, count * (dim + 2), dim + 2):
        peak = max(peak, partials[at + dim])
    for at in range(0, count * (dim + 2), dim + 2):
        weight = exp_below_zero(partials[at + dim] - peak)
        total += weight * partials[at + dim + 1]
        for i in range(dim):
            partials[i] = weight * partials[at + i] + (partials[i] if at else f32(0))
    for i in range(dim):
        out[i] = from_f32(partials[i] / total, like)


def attend_call(
    queries: Tensor, cache: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor
) -> Call:
    """`queries` and `out` are [tokens, heads, dim], and `cache` is [blocks, block size, 2 * kv_heads, dim]."""
    kernel = _attend_kernel(spec.heads, spec.kv_heads, spec.head_dim, cache.shape[1], out.dtype)
    sinks = 0 if spec.sinks is None else spec.sinks
    options = (as_bits(spec.scale), spec.window or _NO_WINDOW, as_bits(spec.soft_cap), sinks)
    return call(kernel, len(spans), queries, cache, out, spans, block_tables, queries.stride(0), *options)


def attend_paged(
    queries: Tensor, cache: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor
) -> None:
    run(attend_call(queries, cache, spec, spans, block_tables, out))
