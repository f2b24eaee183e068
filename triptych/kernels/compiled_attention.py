"""The KV cache's pages in place, for a CPU: storing to them, and attention for single tokens and for longer spans.

A span is its first row, its tokens, its `start`, and where its pages begin. Each kernel skips the other's spans, and
those with no tokens.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.kernels.calls import THREAD, Call, call, run, share, thread_count, thread_number
from triptych.kernels.intrinsics import (
    LANES,
    LIKE,
    OPTIONS,
    TILE_ROWS,
    accumulate,
    address,
    aligned,
    exp_below_zero,
    f32,
    fill,
    keep,
    narrow,
    pointer,
    prefetch,
    soften,
    wide_vectors,
    widen,
)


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
def _single_kernel(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype) -> Any:
    """A thread takes all of its heads in one pass over the keys. With constant sizes, inner loops unroll."""
    group, width, scale, like, size = heads // kv_heads, 2 * kv_heads * dim, dim**-0.5, LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        queries, stored, out = pointer(args[1], like), pointer(args[2], like), pointer(args[3], like)
        spans, pages, stride, task = pointer(args[4], args[4]), pointer(args[5], args[5]), args[6], 0
        own = share(heads * sum([spans[4 * span + 1] == 1 for span in range(args[0])]))
        for span in range(0, 4 * args[0], 4):
            if spans[span + 1] != 1:
                continue
            first, last, task = max(own.start - task, 0), min(own.stop - task, heads), task + heads
            if first >= last:
                continue
            row, length, table = spans[span], spans[span + 2] + 1, spans[span + 3]
            memory = aligned(heads * (2 * dim + length + 1), f32)
            query, result = pointer(address(memory, 0), f32(0)), pointer(address(memory, heads * dim), f32(0))
            totals, scores_at = (
                pointer(address(memory, 2 * heads * dim), f32(0)),
                address(memory, heads * (2 * dim + 1)),
            )
            scores, lines = pointer(scores_at, f32(0)), (first // group * dim, ((last - 1) // group + 1) * dim)
            for i in range(first * dim, last * dim):
                query[i], result[i] = widen(queries[row * stride + i]) * f32(scale), 0
            for key in range(length):
                at, later = _slot(pages, table, key, page), _slot(pages, table, min(key + page, length - 1), page)
                _fetch(args[2] + size * (later * width + lines[0]), size * (lines[1] - lines[0]))
                for head in range(first, last):
                    score = f32(0)
                    for i in range(dim):
                        score += query[head * dim + i] * widen(stored[at * width + head // group * dim + i])
                    scores[head * length + key] = score
            for head in range(first, last):
                totals[head] = soften(scores_at + 4 * head * length, length)
            for key in range(length):
                at, later = _slot(pages, table, key, page), _slot(pages, table, min(key + page, length - 1), page)
                _fetch(args[2] + size * (later * width + width // 2 + lines[0]), size * (lines[1] - lines[0]))
                for head in range(first, last):
                    weight, value = scores[head * length + key], at * width + (kv_heads + head // group) * dim
                    for i in range(dim):
                        result[head * dim + i] += weight * widen(stored[value + i])
            for i in range(first * dim, last * dim):
                out[row * heads * dim + i] = narrow(result[i] / totals[i // dim], like)
            keep(memory)

    return kernel


@njit(inline="always")
def _slot(pages: Any, table: int, key: int, page: int) -> Any:
    return pages[table + key // page] * page + key % page


@njit(inline="always")
def _fetch(at: int, size: int) -> None:
    """Pages lie anywhere, so the hardware cannot guess what is read next."""
    for line in range(at, at + size, 64):
        prefetch(line)


@cache
def _many_kernel(heads: int, kv_heads: int, dim: int, page: int, dtype: torch.dtype) -> Any:
    """The queries that share a KV head lie side by side in a vector's lanes, so each key is read once for all."""
    group, width, scale, tile = heads // kv_heads, 2 * kv_heads * dim, dim**-0.5, page * LANES
    like, size = LIKE[dtype], dtype.itemsize

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        queries, out = pointer(args[1], like), pointer(args[3], like)
        spans, pages, stride, task = pointer(args[4], args[4]), pointer(args[5], args[5]), args[6], 0
        lanes, result, wide = aligned(dim * LANES, f32), aligned(dim * LANES, f32), aligned(page * dim, f32)
        peaks, totals = aligned(tile, f32), aligned(tile, f32)
        lanes_at, result_at, wide_at = address(lanes, 0), address(result, 0), address(wide, 0)
        for span in range(0, args[0] * 4, 4):
            row, count, start, table = spans[span], spans[span + 1], spans[span + 2], spans[span + 3]
            for part in range(kv_heads * ((count * group + LANES - 1) // LANES) if count > 1 else 0):
                task += 1
                if task % thread_count() != thread_number():
                    continue
                # Lane l holds query number first + l: token (first + l) // group, and a head of its group.
                kv_head, first = part % kv_heads, part // kv_heads * LANES
                used = min(count * group - first, LANES)
                length = (start + (first + used - 1) // group) // page + 1
                scores = aligned(length * tile, f32)
                for array in (lanes, result, totals, scores):
                    fill(address(array, 0), len(array), 0)
                fill(address(peaks, 0), tile, -1e30)
                for lane in range(used):
                    at = (row + (first + lane) // group) * stride + (kv_head * group + (first + lane) % group) * dim
                    for i in range(dim):
                        lanes[i * LANES + lane] = widen(queries[at + i]) * f32(scale)
                scores_at = address(scores, 0)
                for number in range(length):
                    at, later = pages[table + number], pages[table + min(number + 1, length - 1)]
                    _widen_page(args[2] + size * kv_head * dim, at, later, wide_at, page, width, dim, size, like)
                    for key in range(0, page, TILE_ROWS):
                        target = scores_at + 4 * (number * tile + key * LANES)
                        accumulate(target, wide_at + 4 * key * dim, dim, 1, lanes_at, dim)
                for lane in range(LANES):
                    for key in range(start + (first + min(lane, used - 1)) // group + 1, length * page):
                        scores[key * LANES + lane] = -1e30
                _soften_lanes(scores_at, length, peaks, totals)
                for number in range(length):
                    at, later = pages[table + number], pages[table + min(number + 1, length - 1)]
                    values = args[2] + size * (kv_heads + kv_head) * dim
                    _widen_page(values, at, later, wide_at, page, width, dim, size, like)
                    for i in range(0, dim, TILE_ROWS):
                        accumulate(
                            result_at + 4 * i * LANES, wide_at + 4 * i, 1, dim, scores_at + 4 * number * tile, page
                        )
                for lane in range(used):
                    total = totals[lane::LANES].sum()
                    at = ((row + (first + lane) // group) * heads + kv_head * group + (first + lane) % group) * dim
                    for i in range(dim):
                        out[at + i] = narrow(result[i * LANES + lane] / total, like)
                keep((scores, wide))

    return kernel


@njit(inline="always")
def _widen_page(
    head: int, number: int, later: int, target: int, page: int, width: int, dim: int, size: int, like: Any
) -> None:
    """One head's part of a page, while that of the page `later` is fetched."""
    stored, wide = pointer(head + size * number * page * width, like), pointer(target, f32(0))
    for key in range(page):
        _fetch(head + size * (later * page + key) * width, size * dim)
        for i in range(dim):
            wide[key * dim + i] = widen(stored[key * width + i])


@njit(**OPTIONS)
def _soften_lanes(scores_at: int, length: int, peaks: np.ndarray, totals: np.ndarray) -> None:
    """Scores [length, page, LANES] become unnormalised weights. `peaks` and `totals` are [page, LANES]."""
    wide_vectors()
    scores, tile = pointer(scores_at, f32(0)), len(peaks)
    for at in range(0, length * tile, tile):
        for j in range(tile):
            peaks[j] = scores[at + j] if scores[at + j] > peaks[j] else peaks[j]
    for lane in range(LANES):
        peaks[lane::LANES] = peaks[lane::LANES].max()
    for at in range(0, length * tile, tile):
        for j in range(tile):
            scores[at + j] = exp_below_zero(scores[at + j] - peaks[j])
            totals[j] += scores[at + j]


def attend_call(queries: Tensor, cache: Tensor, spans: Tensor, pages: Tensor, out: Tensor, many: bool) -> Call:
    """As `paged.attend`, for the spans of one token, or of `many`. For those, `dim` must be a multiple of 8."""
    build, (_, heads, dim) = _many_kernel if many else _single_kernel, queries.shape
    kernel = build(heads, cache.shape[2] // 2, dim, cache.shape[1], out.dtype)
    return call(kernel, len(spans), queries, cache, out, spans, pages, queries.stride(0))


def attend(queries: Tensor, cache: Tensor, spans: Tensor, pages: Tensor, out: Tensor, many: bool) -> None:
    run(attend_call(queries, cache, spans, pages, out, many))
