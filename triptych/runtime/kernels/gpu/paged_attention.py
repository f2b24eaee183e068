"""Paged attention in Triton: causal attention that reads keys and values straight from the KV cache's blocks.

The unit of work is a span: a few consecutive queries of one sequence, as four integers: its first row in the batch,
its number of rows, the first row's index in its sequence, and where its block table starts in `block_tables`.
One program takes a span with all the query heads that share a KV head. Few spans would leave most of the GPU idle,
so the keys can be split among several programs, whose results a second kernel merges. On a GPU with little shared
memory, a span's rows are also divided into tiles, with a program for each.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.kernels.gpu.tiles import fit_tiles

# Scores are in base 2, for `exp2`.
_LOG2_E = tl.constexpr(math.log2(math.e))
# A program's results stay in registers up to this many.
_MAX_RESULTS = 128 * 128


@triton.jit
def _store(
    cache: tl.tensor, kv: tl.tensor, slots: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    tl.store(cache + tl.load(slots + token) * WIDTH + column, tl.load(kv + token * STRIDE + column, inside), inside)


def store(cache: Tensor, kv: Tensor, slots: Tensor) -> None:
    """Write `kv` [tokens, 2 * kv_heads, dim] to its slots in `cache` [blocks, block size, 2 * kv_heads, dim]."""
    width = kv.shape[1] * kv.shape[2]
    _store[(kv.shape[0],)](cache, kv, slots, kv.stride(0), width, triton.next_power_of_2(width))


@triton.jit
def _widen(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The cache may be in FP8. Triton's own way from there to bfloat16 takes a slow instruction for each value."""
    if values.dtype.is_fp8() and dtype.is_bf16():
        values = values.to(tl.float32)
    return values.to(dtype)


@triton.jit
def _copy_blocks(cache: tl.tensor, numbers: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    number = tl.load(numbers + index)
    if number > 0 or index == 0:
        for start in range(0, SIZE, BLOCK):
            at = start + tl.arange(0, BLOCK)
            values = tl.load(cache + number * SIZE + at, at < SIZE)
            tl.store(out + index * SIZE + at, _widen(values, out.dtype.element_ty), at < SIZE)


def copy_blocks(cache: Tensor, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `cache[numbers]` in `dtype`. After the first number, a 0 is padding, and its copy is left unwritten."""
    out = cache.new_empty((len(numbers), *cache.shape[1:]), dtype=dtype)
    _copy_blocks[(len(numbers),)](cache, numbers, out, cache.stride(0), 8192, num_warps=8)
    return out


@triton.jit
def _attend(
    queries: tl.tensor, cache: tl.tensor, spans: tl.tensor, block_tables: tl.tensor, out: tl.tensor, sums: tl.tensor,
    sinks: tl.tensor, scale: float,
    STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    TILES: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, HAS_SINKS: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) // TILES
    split = tl.program_id(1)
    span = spans + tl.program_id(2) * 4
    first_row = tl.load(span)
    count = tl.load(span + 1).to(tl.int32)
    first_index = tl.load(span + 2).to(tl.int32)
    table = block_tables + tl.load(span + 3)

    span_row = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    token = span_row // GROUP
    head = kv_head * GROUP + span_row % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    real = (token < count)[:, None] & (column < DIM)
    q = tl.load(queries + ((first_row + token) * STRIDE + head * DIM)[:, None] + column, real, 0.0)

    length = first_index + count
    first_key = 0
    if WINDOW:
        first_key = tl.maximum(first_index + 1 - WINDOW, 0) // KEYS * KEYS
    split_keys = tl.cdiv(length - first_key, SPLITS * KEYS) * KEYS
    first_key += split * split_keys
    # The floor is finite, so that a split with no keys yields a weight of zero and no NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first_key, tl.minimum(first_key + split_keys, length), KEYS):
        index = start + tl.arange(0, KEYS)
        # Past the end, read the reserved block 0. Its values are finite, and masked below.
        slot = tl.load(table + index // BLOCK_SIZE, index < length, 0) * BLOCK_SIZE + index % BLOCK_SIZE
        at = cache + ((slot * 2 * KV_HEADS + kv_head) * DIM)[:, None] + column
        if COLUMNS == DIM:
            k = tl.load(at)
            v = tl.load(at + KV_HEADS * DIM)
        else:
            k = tl.load(at, column < DIM, 0.0)
            v = tl.load(at + KV_HEADS * DIM, column < DIM, 0.0)
        k = _widen(k, q.dtype)
        v = _widen(v, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            # This is tanh, which Triton's language lacks.
            scores = SOFT_CAP * _LOG2_E * (2 * tl.sigmoid(scores * (2 / (SOFT_CAP * _LOG2_E))) - 1)
        # Without a window, only the last rounds of a span hold keys that some of its queries cannot see.
        if WINDOW > 0 or start + KEYS > first_index:
            visible = index[None, :] <= (first_index + token)[:, None]
            if WINDOW:
                visible &= index[None, :] > (first_index + token - WINDOW)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    row = ((first_row + token) * KV_HEADS * GROUP + head) * SPLITS + split
    tl.store(out + row[:, None] * DIM + column, result / total[:, None], real)
    if SPLITS > 1:
        tl.store(sums + row, peak + tl.log2(total), token < count)


@triton.jit
def _merge(
    parts: tl.tensor, sums: tl.tensor, out: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split = row * SPLITS + tl.arange(0, SPLITS)
    column = tl.arange(0, COLUMNS)
    logs = tl.load(sums + split)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(parts + split[:, None] * DIM + column[None, :], column[None, :] < DIM, 0.0)
    tl.store(out + row * DIM + column, tl.sum(values * weights[:, None], 0) / tl.sum(weights), column < DIM)


@contextmanager
def merged_splits(out: Tensor, tokens: int, splits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields room for each split's results and log sums, and then merges them into the first `tokens` rows of `out`.

    A single split writes `out` itself.
    """
    if splits == 1:
        yield out, out
        return
    _, heads, dim = out.shape
    parts = out.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
    sums = parts.new_empty(tokens, heads, splits)
    yield parts, sums
    _merge[(tokens * heads,)](parts, sums, out, dim, splits, triton.next_power_of_2(dim))


def attend(
    queries: Tensor, cache: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor, rows: int,
    splits: int,
) -> None:  # fmt: skip
    """Write the spans' results to `out`, [tokens, heads, dim] like `queries`.

    `rows`, a power of two from 16, bounds a span's queries times the heads in a group. `splits` is a power of two.
    With more than one split, every row of `queries` must belong to a span.
    """
    tokens, heads, dim = queries.shape
    kv_heads = cache.shape[2] // 2
    columns = max(triton.next_power_of_2(dim), 16)
    # Wider rows take fewer keys a round, to stay within shared memory.
    keys = 64 if columns * queries.element_size() <= 256 else 32
    tile_rows, keys = fit_tiles(queries, min(rows, _MAX_RESULTS // columns), keys, columns, kv_buffers=1)
    tiles = rows // tile_rows
    with merged_splits(out, tokens, splits) as (parts, sums):
        _attend[(kv_heads * tiles, splits, spans.shape[0])](
            queries, cache, spans, block_tables, parts, sums, spec.sinks, spec.scale * _LOG2_E.value,
            queries.stride(0), kv_heads, heads // kv_heads, dim, cache.shape[1], splits, tile_rows, keys, columns,
            tiles, spec.window, spec.soft_cap, spec.sinks is not None, num_warps=4, num_stages=3,
        )  # fmt: skip
