"""The KV cache's pages in place, for a CPU: storing to them, and causal attention in float32.

A span is its first row, its tokens, its `start`, and where its pages begin. It may have no tokens. A task is some of a
span's queries that share a KV head, and a stretch of its keys. Its result for a query is a part: the weighted values,
the highest score, and the sum of the weights. A query's parts are merged at the end.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.runtime.kernels.cpu.float_matmul import COLUMNS, LANES, ROWS, multiply, transpose
from triptych.runtime.kernels.cpu.intrinsics import (
    LIKE,
    OPTIONS,
    address,
    aligned,
    exp_below_zero,
    f32,
    fill,
    greatest,
    keep,
    narrow,
    pointer,
    prefetch,
    wide_vectors,
    widen,
)
from triptych.runtime.kernels.cpu.openmp import THREAD, Call, barrier, call, common, run, share, take

# A task's most queries, and the keys that are widened at a time.
_QUERIES, _KEYS = 96, 64
# A span of few tokens would be too few tasks, so its keys are split.
_FEW, _SPLITS = 16, 4


@cache
def _store_kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        source, target, slots = pointer(args[1], np.uint8(0)), pointer(args[2], np.uint8(0)), pointer(args[3], args[3])
        stride, size = args[4], args[5]
        for row in share(args[0]):
            slot = slots[row]
            for i in range(size):
                target[slot * size + i] = source[row * stride + i]

    return kernel


def store_call(kv: Tensor, cache: Tensor, slots: Tensor) -> Call:
    return call(_store_kernel(), len(kv), kv, cache, slots, kv.stride(0) * kv.itemsize, kv[0].nbytes)


@cache
def _kernel(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype) -> Any:
    """With constant sizes, inner loops unroll."""
    group, like, size, scale = heads // kv_heads, LIKE[dtype], dtype.itemsize, f32(dim**-0.5)
    slot, wide = 2 * kv_heads * dim * size, -(-dim // COLUMNS) * COLUMNS

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        spans, count = pointer(args[4], args[4]), args[0]
        # For each span, its first task and its first part.
        tasks, places = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64)
        for span in range(count):
            tokens = spans[4 * span + 1]
            tasks[span + 1] = tasks[span] + -(-tokens * group // _QUERIES) * kv_heads * _splits(tokens)
            places[span + 1] = places[span] + tokens * heads * _splits(tokens)
        parts, memory = common(args, 4 * places[count] * (dim + 2))
        q, result, scores = aligned(_QUERIES * dim, f32), aligned(_QUERIES * wide, f32), aligned(ROWS * _KEYS, f32)
        keys, values = aligned(dim * _KEYS, f32), aligned(_KEYS * wide, f32)
        peaks, totals = np.empty(_QUERIES, f32), np.empty(_QUERIES, f32)
        fill(address(values, 0), len(values), 0)
        span, task = 0, take(args)
        while task < tasks[count]:
            while task >= tasks[span + 1]:
                span += 1
            row, tokens, start, table = spans[4 * span], spans[4 * span + 1], spans[4 * span + 2], spans[4 * span + 3]
            # Backwards, because later queries have more keys. Query n is token n // group's, for a head of the group.
            number, splits = tasks[span + 1] - 1 - task, _splits(tokens)
            kv_head, split = number % kv_heads, number // kv_heads % splits
            first = number // kv_heads // splits * _QUERIES
            used = min(tokens * group - first, _QUERIES)
            last_key = start + (first + used - 1) // group
            for n in range(used):
                at = (row + (first + n) // group) * args[6] + (kv_head * group + (first + n) % group) * dim
                source, target = pointer(args[1] + size * at, like), pointer(address(q, n * dim), f32(0))
                for i in range(dim):
                    target[i] = widen(source[i]) * scale
                peaks[n], totals[n] = -1e30, 0
            fill(address(result, 0), used * wide, 0)
            pages, head = pointer(args[5] + 8 * table, table), args[2] + size * kv_head * dim
            blocks = last_key // _KEYS + 1
            for key in range(blocks * split // splits * _KEYS, blocks * (split + 1) // splits * _KEYS, _KEYS):
                for lane in range(0, _KEYS, LANES):
                    here = head + slot * _slot(pages, key + lane, last_key, page)
                    later = head + slot * _slot(pages, key + lane + _KEYS, last_key, page)
                    transpose(here, slot, dim, address(keys, lane), 4 * _KEYS, like, size)
                    for n in range(LANES):
                        _fetch(later + n * slot, size * dim)
                        _fetch(later + n * slot + slot // 2, size * dim)
                        source = pointer(here + n * slot + slot // 2, like)
                        target = pointer(address(values, (lane + n) * wide), f32(0))
                        for i in range(dim):
                            target[i] = widen(source[i])
                # What another request left there gets no weight, but it need not be finite.
                for n in range(last_key + 1 - key, _KEYS):
                    fill(address(values, n * wide), dim, 0)
                for top in range(max((key - start) * group - first, 0), used, ROWS):
                    rows, weights = min(used - top, ROWS), (address(scores, 0), 4 * _KEYS)
                    for i in range(0, _KEYS, COLUMNS):
                        left, right = (address(q, top * dim), 4 * dim), (address(keys, i), 4 * _KEYS)
                        multiply((address(scores, i), 4 * _KEYS), left, right, rows, dim, False)
                    for n in range(top, top + rows):
                        seen, own = start + (first + n) // group + 1 - key, address(scores, (n - top) * _KEYS)
                        if seen < _KEYS:
                            fill(own + 4 * seen, _KEYS - seen, -1e30)
                        peaks[n], totals[n] = _weigh(own, peaks[n], totals[n], address(result, n * wide), wide)
                    for i in range(0, wide, COLUMNS):
                        tile, right = (address(result, top * wide + i), 4 * wide), (address(values, i), 4 * wide)
                        multiply(tile, weights, right, rows, _KEYS, True)
            for n in range(used):
                query = (first + n) // group * heads + kv_head * group + (first + n) % group
                part = pointer(parts + 4 * (places[span] + query * splits + split) * (dim + 2), f32(0))
                sums = pointer(address(result, n * wide), f32(0))
                for i in range(dim):
                    part[i] = sums[i]
                part[dim], part[dim + 1] = peaks[n], totals[n]
            task = take(args)
        barrier()
        for span in range(count):
            row, tokens = spans[4 * span], spans[4 * span + 1]
            for query in share(tokens * heads):
                own = parts + 4 * (places[span] + query * _splits(tokens)) * (dim + 2)
                _merge(own, _splits(tokens), pointer(args[3] + size * (row * heads + query) * dim, like), dim, like)
        barrier()
        keep((memory, q, result, scores, keys, values))

    return kernel


@njit(inline="always")
def _splits(tokens: int) -> int:
    return _SPLITS if tokens <= _FEW else 1


@njit(inline="always")
def _slot(pages: Any, key: int, last_key: int, page: int) -> Any:
    """Past the last page, that page again."""
    return pages[min(key, last_key) // page] * page + key % page


@njit(inline="always")
def _fetch(at: int, size: int) -> None:
    """Pages lie anywhere, so the hardware cannot guess what is read next."""
    for line in range(0, size, 64):
        prefetch(at + line)


@njit(inline="always")
def _weigh(scores_at: int, peak: Any, total: Any, result_at: int, width: int) -> tuple[Any, Any]:
    """A query's scores become weights. Returns its highest score and the sum of its weights, with those before."""
    scores, result = pointer(scores_at, f32(0)), pointer(result_at, f32(0))
    highest, mass = greatest(scores_at, _KEYS), f32(0)
    if highest > peak:
        decay = exp_below_zero(peak - highest)
        peak, total = highest, total * decay
        for i in range(width):
            result[i] *= decay
    for i in range(_KEYS):
        scores[i] = exp_below_zero(scores[i] - peak)
        mass += scores[i]
    return peak, total + mass


@njit(inline="always")
def _merge(parts_at: int, count: int, out: Any, dim: int, like: Any) -> None:
    parts, peak, total = pointer(parts_at, f32(0)), f32(-1e30), f32(0)
    for at in range(0, count * (dim + 2), dim + 2):
        peak = max(peak, parts[at + dim])
    for at in range(0, count * (dim + 2), dim + 2):
        weight = exp_below_zero(parts[at + dim] - peak)
        total += weight * parts[at + dim + 1]
        for i in range(dim):
            parts[i] = weight * parts[at + i] + (parts[i] if at else f32(0))
    for i in range(dim):
        out[i] = narrow(parts[i] / total, like)


def attend_call(queries: Tensor, cache: Tensor, spans: Tensor, pages: Tensor, out: Tensor) -> Call:
    """As `paged.attend`, for spans of any length."""
    _, heads, dim = queries.shape
    kernel = _kernel(heads, cache.shape[2] // 2, dim, cache.shape[1], out.dtype)
    return call(kernel, len(spans), queries, cache, out, spans, pages, queries.stride(0))


def attend(queries: Tensor, cache: Tensor, spans: Tensor, pages: Tensor, out: Tensor) -> None:
    run(attend_call(queries, cache, spans, pages, out))
