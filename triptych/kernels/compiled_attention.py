"""Attention over the KV cache's pages in place, for a CPU: for single tokens, and for the few tokens of a draft."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from torch import Tensor

from triptych.kernels.intrinsics import (
    LANES,
    LIKE,
    OPTIONS,
    THREAD,
    TILE_ROWS,
    accumulate,
    exp_below_zero,
    f32,
    in_parallel,
    keep,
    narrow,
    pointer,
    thread_count,
    thread_number,
    widen,
)


@cache
def _attention_kernel(heads: int, kv_heads: int, dim: int, page: int, bfloat16: bool) -> Any:
    """What each thread runs. With the sizes as constants, the inner loops unroll into vector code."""
    group, width, scale = heads // kv_heads, 2 * kv_heads * dim, dim**-0.5
    like = LIKE[torch.bfloat16 if bfloat16 else torch.float32]

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        queries, stored, out = pointer(args[0], like), pointer(args[1], like), pointer(args[2], like)
        singles, pages, count, stride = pointer(args[3], args[3]), pointer(args[4], args[4]), args[5], args[6]
        query, result = np.empty(dim, f32), np.empty(dim, f32)
        for task in range(thread_number(), count * heads, thread_count()):
            block, head = task // heads * 4, task % heads
            row, length, table = singles[block], singles[block + 2] + 1, singles[block + 3]
            for i in range(dim):
                query[i], result[i] = widen(queries[row * stride + head * dim + i]) * f32(scale), 0
            scores, peak, total = np.empty(length, f32), f32(-1e30), f32(0)
            for key in range(length):
                at = (pages[table + key // page] * page + key % page) * width + head // group * dim
                score = f32(0)
                for i in range(dim):
                    score += query[i] * widen(stored[at + i])
                scores[key], peak = score, max(peak, score)
            for key in range(length):
                scores[key] = np.exp(scores[key] - peak)
                total += scores[key]
            for key in range(length):
                at = (pages[table + key // page] * page + key % page) * width + (kv_heads + head // group) * dim
                weight = scores[key]
                for i in range(dim):
                    result[i] += weight * widen(stored[at + i])
            for i in range(dim):
                out[(row * heads + head) * dim + i] = narrow(result[i] / total, like)

    return kernel


def attend(queries: Tensor, cache: Tensor, singles: Tensor, pages: Tensor, out: Tensor) -> None:
    """As `paged.attend`, for blocks of one query."""
    _, heads, dim = queries.shape
    kernel = _attention_kernel(heads, cache.shape[2] // 2, dim, cache.shape[1], out.dtype == torch.bfloat16)
    in_parallel(kernel, *(t.data_ptr() for t in (queries, cache, out, singles, pages)), len(singles), queries.stride(0))


@cache
def _few_kernel(heads: int, kv_heads: int, dim: int, page: int, bfloat16: bool) -> Any:
    """The queries that share a KV head lie side by side in a vector's lanes, so each key is read once for all."""
    group, width, scale, tile = heads // kv_heads, 2 * kv_heads * dim, dim**-0.5, page * LANES
    like = LIKE[torch.bfloat16 if bfloat16 else torch.float32]

    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        queries, stored, out = pointer(args[0], like), pointer(args[1], like), pointer(args[2], like)
        spans, pages, stride, task = pointer(args[3], args[3]), pointer(args[4], args[4]), args[6], 0
        lanes, result, wide = np.empty(dim * LANES, f32), np.empty(dim * LANES, f32), np.empty(page * dim, f32)
        peaks, totals = np.empty(tile, f32), np.empty(tile, f32)
        lanes_at, result_at, wide_at = (
            np.int64(lanes.ctypes.data),
            np.int64(result.ctypes.data),
            np.int64(wide.ctypes.data),
        )
        for span in range(0, args[5] * 4, 4):
            row, count, start, table = spans[span], spans[span + 1], spans[span + 2], spans[span + 3]
            for part in range(kv_heads * ((count * group + LANES - 1) // LANES)):
                task += 1
                if task % thread_count() != thread_number():
                    continue
                # Lane l holds query number first + l: token (first + l) // group, and a head of its group.
                kv_head, first = part % kv_heads, part // kv_heads * LANES
                used = min(count * group - first, LANES)
                length = (start + (first + used - 1) // group) // page + 1
                lanes[:], result[:], peaks[:], totals[:] = 0, 0, -1e30, 0
                for lane in range(used):
                    at = (row + (first + lane) // group) * stride + (kv_head * group + (first + lane) % group) * dim
                    for i in range(dim):
                        lanes[i * LANES + lane] = widen(queries[at + i]) * f32(scale)
                scores = np.zeros(length * tile, f32)
                scores_at = np.int64(scores.ctypes.data)
                for number in range(length):
                    _widen_page(stored, pages[table + number] * page * width + kv_head * dim, wide_at, page, width, dim)
                    for key in range(0, page, TILE_ROWS):
                        target = scores_at + 4 * (number * tile + key * LANES)
                        accumulate(target, wide_at + 4 * key * dim, dim, 1, lanes_at, dim)
                for lane in range(LANES):
                    for key in range(start + (first + min(lane, used - 1)) // group + 1, length * page):
                        scores[key * LANES + lane] = -1e30
                _soften(scores_at, length, peaks, totals)
                for number in range(length):
                    at = pages[table + number] * page * width + (kv_heads + kv_head) * dim
                    _widen_page(stored, at, wide_at, page, width, dim)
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
def _widen_page(stored: Any, at: int, target: int, page: int, width: int, dim: int) -> None:
    wide = pointer(target, f32(0))
    for key in range(page):
        for i in range(dim):
            wide[key * dim + i] = widen(stored[at + key * width + i])


@njit(**OPTIONS)
def _soften(address: int, length: int, peaks: np.ndarray, totals: np.ndarray) -> None:
    """Scores [length, page, LANES] become unnormalised weights. `peaks` and `totals` are [page, LANES]."""
    scores, tile = pointer(address, f32(0)), len(peaks)
    for at in range(0, length * tile, tile):
        for j in range(tile):
            peaks[j] = scores[at + j] if scores[at + j] > peaks[j] else peaks[j]
    for lane in range(LANES):
        peaks[lane::LANES] = peaks[lane::LANES].max()
    for at in range(0, length * tile, tile):
        for j in range(tile):
            scores[at + j] = exp_below_zero(scores[at + j] - peaks[j])
            totals[j] += scores[at + j]


def attend_few(queries: Tensor, cache: Tensor, spans: Tensor, pages: Tensor, out: Tensor) -> None:
    """As `attend`, for spans of several queries. A head's width must be a multiple of 8."""
    _, heads, dim = queries.shape
    kernel = _few_kernel(heads, cache.shape[2] // 2, dim, cache.shape[1], out.dtype == torch.bfloat16)
    in_parallel(kernel, *(t.data_ptr() for t in (queries, cache, out, spans, pages)), len(spans), queries.stride(0))
