"""RoPE as one Triton kernel. It computes the angles from positions, and norms and rotates queries and keys in place."""

import triton
import triton.language as tl
from torch import Tensor

from triptych.runtime.rotary import Angles

# From this many tokens on, one program takes all of a token's heads, so that its sines are computed once.
_MANY_TOKENS = 1024
_BLOCK_HEADS = 8


@triton.jit
def _load_pairs(
    heads: tl.tensor, wanted: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`heads` is a column of addresses. Returns the pairs' first and second elements, each [heads, BLOCK]."""
    if ADJACENT:
        column = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(heads + column, wanted & (column < 2 * PAIRS), 0.0)
        first, second = tl.split(tl.reshape(both, (heads.shape[0], BLOCK, 2)))
    else:
        column = tl.arange(0, BLOCK)[None, :]
        first = tl.load(heads + column, wanted & (column < PAIRS), 0.0)
        second = tl.load(heads + PAIRS + column, wanted & (column < PAIRS), 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _rotate(
    qk: tl.tensor, positions: tl.tensor, axes: tl.tensor, frequencies: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    scale: float, eps: float,
    STRIDE: tl.constexpr, AXES: tl.constexpr, Q_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr, NORMED: tl.constexpr,
    ROUNDS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_REST: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK)
    axis = tl.load(axes + pair, pair < PAIRS, 0)
    position = tl.zeros((BLOCK,), tl.float32)
    for a in tl.static_range(AXES):
        position = tl.where(axis == a, tl.load(positions + token * AXES + a).to(tl.float32), position)
    angle = position * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    cos = (tl.cos(angle) * scale)[None, :]
    sin = (tl.sin(angle) * scale)[None, :]

    for done in tl.static_range(ROUNDS):
        head = ((tl.program_id(1) * ROUNDS + done) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        at = qk + token * STRIDE + head * DIM
        wanted = head < HEADS
        first, second = _load_pairs(at, wanted, PAIRS, BLOCK, ADJACENT)
        if NORMED:
            weights = tl.where(head < Q_HEADS, q_norm, k_norm)
            squares = tl.sum(first * first + second * second, 1)
            if BLOCK_REST:
                later = 2 * PAIRS + tl.arange(0, BLOCK_REST)[None, :]
                in_rest = wanted & (later < DIM)
                rest = tl.load(at + later, in_rest, 0.0).to(tl.float32)
                squares += tl.sum(rest * rest, 1)
            norm = tl.rsqrt(squares / DIM + eps)[:, None]
            if BLOCK_REST:
                tl.store(at + later, rest * norm * tl.load(weights + later, in_rest), in_rest)
            first_weight, second_weight = _load_pairs(weights, wanted, PAIRS, BLOCK, ADJACENT)
            first = first * norm * first_weight
            second = second * norm * second_weight
        first, second = first * cos - second * sin, second * cos + first * sin
        if ADJACENT:
            column = tl.arange(0, 2 * BLOCK)[None, :]
            tl.store(at + column, tl.interleave(first, second), wanted & (column < 2 * PAIRS))
        else:
            tl.store(at + pair[None, :], first, wanted & (pair[None, :] < PAIRS))
            tl.store(at + PAIRS + pair[None, :], second, wanted & (pair[None, :] < PAIRS))


def rotate_(qk: Tensor, angles: Angles, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    tokens, all_heads, dim = qk.shape
    rotary = angles.rotary
    pairs = len(angles.rotary.frequencies)
    blocks = triton.cdiv(all_heads, _BLOCK_HEADS)
    rest = dim - 2 * pairs
    rounds = blocks if tokens >= _MANY_TOKENS else 1
    _rotate[(tokens, blocks // rounds)](
        qk, angles.positions, rotary.axes, rotary.frequencies, *(norms or (qk, qk)), rotary.scale, eps,
        qk.stride(0), angles.positions.shape[1], heads, all_heads, dim, pairs, rotary.adjacent, norms is not None,
        rounds, _BLOCK_HEADS, triton.next_power_of_2(pairs), rest and triton.next_power_of_2(rest),
        num_warps=2,
    )  # fmt: skip
