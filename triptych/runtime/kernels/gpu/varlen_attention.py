"""A vision encoder's attention, without a mask, over packed sequences of any lengths in one Triton kernel.

It is as fast as cuDNN's, which however takes 50 ms to plan for each new length, and nearly every image has its own.
A head is cut in two parts, such as 64 and 16 for SigLIP's 72 elements, which would otherwise be padded to 128.
"""

import math
from functools import lru_cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.runtime.kernels.gpu.tiles import fit_tiles

# For each element size, these are a program's queries and a round's keys, if shared memory allows.
_TILES = {2: (128, 64), 4: (32, 32)}


@triton.jit
def _load(rows: tl.tensor, inside: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Loads COUNT elements of each head, from FIRST on. `rows` is a column of addresses."""
    column = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + column, inside[:, None] & (column < DIM), 0.0)


@triton.jit
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, starts: tl.tensor, out: tl.tensor, scale: float,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.load(starts + tl.program_id(2))
    head = tl.program_id(1) * DIM
    length = (tl.load(starts + tl.program_id(2) + 1) - first).to(tl.int32)
    if tl.program_id(0) * ROWS < length:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        key = tl.arange(0, KEYS)
        q_at = queries + (first + row[:, None]) * STRIDE + head
        real = row < length
        q = _load(q_at, real, 0, MAIN, DIM)
        q_rest = _load(q_at, real, MAIN, REST, DIM)
        peak = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        result = tl.zeros([ROWS, MAIN], tl.float32)
        result_rest = tl.zeros([ROWS, REST], tl.float32)
        # The last, ragged round stays in the loop. On Hopper, Triton 3.6 gives wrong results for one after it.
        for start in range(0, length, KEYS):
            base = (first + start) * STRIDE + head
            inside = start + key < length
            k_at = keys + base + key[:, None] * STRIDE
            v_at = values + base + key[:, None] * STRIDE
            scores = tl.dot(q, tl.trans(_load(k_at, inside, 0, MAIN, DIM)), input_precision="ieee")
            scores = tl.dot(q_rest, tl.trans(_load(k_at, inside, MAIN, REST, DIM)), scores, input_precision="ieee")
            if length - start < KEYS:
                scores = tl.where(inside[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
            weights = weights.to(q.dtype)
            result = result * decay[:, None]
            result_rest = result_rest * decay[:, None]
            result = tl.dot(weights, _load(v_at, inside, 0, MAIN, DIM), result, input_precision="ieee")
            result_rest = tl.dot(weights, _load(v_at, inside, MAIN, REST, DIM), result_rest, input_precision="ieee")
        target = out + (first + row[:, None]) * WIDTH + head
        column = tl.arange(0, MAIN)[None, :]
        later = MAIN + tl.arange(0, REST)[None, :]
        tl.store(target + column, result / total[:, None], real[:, None] & (column < DIM))
        tl.store(target + later, result_rest / total[:, None], real[:, None] & (later < DIM))


@lru_cache(1)
def _starts(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns FlashAttention's `cu_seqlens`. It is cached, because every layer asks for the same lengths."""
    return torch.tensor([0, *accumulate(lengths)]).to(device, non_blocking=True)


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    tokens, heads, dim = q.shape
    main = max(triton.next_power_of_2(dim) // 2, 16)
    rest = triton.next_power_of_2(max(dim - main, 16))
    rows, keys = fit_tiles(q, *_TILES[q.itemsize], main + rest, kv_buffers=2)
    out = q.new_empty(tokens, heads * dim)
    _attend[(triton.cdiv(max(lengths), rows), heads, len(lengths))](
        q, k, v, _starts(lengths, q.device), out, math.log2(math.e) / math.sqrt(dim),
        q.stride(0), heads * dim, dim, main, rest, rows, keys,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
