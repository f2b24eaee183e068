"""The operations of `plain`, each as one Triton kernel that computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_rms_norm(
    residual: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    total = tl.load(residual + at, inside, 0.0).to(tl.float32) + tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + at, total * scale * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


def add_rms_norm_(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    _add_rms_norm[(tokens,)](residual, x, weight, out, eps, width, triton.next_power_of_2(width), num_warps=8)
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_mul[(tokens, triton.cdiv(width, 1024))](gate_up, out, width, 1024)
    return out


@triton.jit
def _rotate(
    qk: tl.tensor, angles: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: float,
    STRIDE: tl.constexpr, Q_HEADS: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
    NORMED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    in_head = column < HALF
    inside = (head < HEADS) & in_head
    at = qk + token * STRIDE + head * 2 * HALF + column
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        is_query = head < Q_HEADS
        first *= scale * tl.where(is_query, tl.load(q_norm + column, in_head), tl.load(k_norm + column, in_head))
        later = column + HALF
        second *= scale * tl.where(is_query, tl.load(q_norm + later, in_head), tl.load(k_norm + later, in_head))
    cos = tl.load(angles + token * 2 * HALF + column, in_head)
    sin = tl.load(angles + token * 2 * HALF + HALF + column, in_head)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + HALF, second * cos + first * sin, inside)


def rotate_(qk: Tensor, angles: Tensor, heads: int, norms: tuple[Tensor, Tensor] | None, eps: float) -> None:
    tokens, all_heads, dim = qk.shape
    _rotate[(tokens, triton.cdiv(all_heads, 8))](
        qk, angles, *(norms or (qk, qk)), eps,
        qk.stride(0), heads, all_heads, dim // 2, norms is not None, 8, triton.next_power_of_2(dim // 2),
        num_warps=2,
    )  # fmt: skip
