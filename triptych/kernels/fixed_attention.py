"""A tower's attention, without a mask, with both of its products in 16-bit fixed point."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import cfunc
from torch import Tensor

from triptych.kernels.calls import THREAD, as_bits, call, from_bits, run, share
from triptych.kernels.fixed_point import BLOCK, COLUMNS, ROWS, multiply, pack_panel, quantise
from triptych.kernels.intrinsics import OPTIONS, address, aligned, f32, fill, keep, pointer, soften, wide_vectors


def fits(q: Tensor, k: Tensor) -> bool:
    """For [batch, heads, tokens, dim]. Over few tokens, packing the keys costs more than it saves."""
    return q.dtype == torch.float32 and q.shape == k.shape and q.shape[3] <= BLOCK <= q.shape[2]


def attend_all(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are float32 [batch, tokens, heads, dim], and `dim` is at most BLOCK."""
    q, k, v, out = q.contiguous(), k.contiguous(), v.contiguous(), q.new_empty(q.shape)
    run(call(_kernel(), *q.shape, q, k, v, out, as_bits(scale)))
    return out


@cache
def _kernel() -> Any:
    @cfunc(THREAD, **OPTIONS)
    def kernel(args: Any) -> None:
        wide_vectors()
        values, out, like = pointer(args[6], f32(0)), pointer(args[7], f32(0)), f32(0)
        tokens, heads, dim, scale = args[1], args[2], args[3], f32(from_bits(args[8]))
        width, blocks, dim_pairs, token_pairs = heads * dim, -(-tokens // BLOCK), (dim + 1) // 2, (tokens + 1) // 2
        keys_wide, dim_wide = -(-tokens // COLUMNS) * COLUMNS, -(-dim // COLUMNS) * COLUMNS
        k, k_scales = aligned(keys_wide * dim_pairs, np.int32), aligned(keys_wide, f32)
        v, v_scales = aligned(dim_wide * token_pairs, np.int32), aligned(dim_wide * blocks, f32)
        # Rows a power of two apart would compete for the same places in the cache.
        stride = keys_wide + 16
        left, left_scales, turned = aligned(ROWS * BLOCK, np.int16), aligned(ROWS, f32), aligned(dim * stride, f32)
        scores, result, totals = aligned(ROWS * stride, f32), aligned(ROWS * dim_wide, f32), aligned(ROWS, f32)
        for task in share(args[0] * heads):
            head = task // heads * tokens * width + task % heads * dim
            for key in range(0, tokens, COLUMNS):
                source, panel = args[5] + 4 * (head + key * width), address(k, key * dim_pairs)
                pack_panel(source, min(tokens - key, COLUMNS), 4 * width, dim, panel, address(k_scales, key), like)
            for key in range(tokens):
                for i in range(dim):
                    turned[i * stride + key] = values[head + key * width + i]
            for i in range(0, dim, COLUMNS):
                panel, scales = address(v, i * token_pairs), address(v_scales, i * blocks)
                pack_panel(address(turned, i * stride), min(dim - i, COLUMNS), 4 * stride, tokens, panel, scales, like)
            for top in range(0, tokens, ROWS):
                rows, factor = min(tokens - top, ROWS), (address(left, 0), address(left_scales, 0))
                for row in range(rows):
                    source = args[4] + 4 * (head + (top + row) * width)
                    left_scales[row] = quantise(source, dim, address(left, row * BLOCK), like) * scale
                fill(address(scores, 0), len(scores), 0)
                fill(address(result, 0), len(result), 0)
                for key in range(0, tokens, COLUMNS):
                    right = address(k, key * dim_pairs), address(k_scales, key)
                    multiply(address(scores, key), 4 * stride, rows, *factor, *right, dim_pairs)
                for row in range(rows):
                    totals[row] = soften(address(scores, row * stride), tokens)
                for key in range(0, tokens, BLOCK):
                    count = min(tokens - key, BLOCK)
                    for row in range(rows):
                        source = address(scores, row * stride + key)
                        left_scales[row] = quantise(source, count, address(left, row * BLOCK), like) / totals[row]
                    for i in range(0, dim, COLUMNS):
                        panel = address(v, i * token_pairs + key // 2 * COLUMNS)
                        scales = address(v_scales, i * blocks + key // BLOCK * COLUMNS)
                        multiply(address(result, i), 4 * dim_wide, rows, *factor, panel, scales, (count + 1) // 2)
                for row in range(rows):
                    for i in range(dim):
                        out[head + (top + row) * width + i] = result[row * dim_wide + i]
        keep((k, k_scales, v, v_scales, left, left_scales, turned, scores, result))

    return kernel
