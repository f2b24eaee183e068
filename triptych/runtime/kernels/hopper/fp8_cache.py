"""Attention over a KV cache in FP8. Decoding runs fp8_decode.cu, and prompts run attention.cu on a 16-bit copy."""

import ctypes
import math
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.fp8 import FP8
from triptych.runtime.kernels.hopper import attention
from triptych.runtime.kernels.hopper.program import DTYPES, preamble, read_source

if TYPE_CHECKING:
    from triptych.runtime.kernels.hopper.driver import Kernel

_DIM = 128
_BLOCK_SIZE = 16
_MAX_GROUP = 8
_THREADS = 128
_MAX_COPY_BYTES = 2**27


def supports(blocks: Tensor, spec: AttentionSpec, dtype: torch.dtype) -> bool:
    """`dtype` is that of the queries."""
    if blocks.dtype != FP8 or dtype not in DTYPES or not attention.is_available(blocks.device):
        return False
    fits = (spec.head_dim, blocks.shape[1]) == (_DIM, _BLOCK_SIZE) and spec.heads // spec.kv_heads <= _MAX_GROUP
    return fits and attention.is_plain(spec)


def max_copied_blocks(blocks: Tensor) -> int:
    """The longest list of blocks to give to `attend_prefills`."""
    return _MAX_COPY_BYTES // (2 * blocks.stride(0))


def attend_decodes(
    queries: Tensor, blocks: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor, splits: int
) -> None:
    """As `paged_attention.attend`, for spans of one token."""
    from triptych.runtime.kernels.gpu.paged_attention import merged_splits

    kernel = _load(queries.dtype, spec.kv_heads, spec.heads // spec.kv_heads, queries.device)
    with merged_splits(out, len(queries), splits) as (parts, sums):
        tensors = queries, blocks, spans, block_tables, out, parts, sums
        numbers = ctypes.c_int64(queries.stride(0)), ctypes.c_int(splits), ctypes.c_float(spec.scale / math.log(2))
        arguments = (*(ctypes.c_void_p(each.data_ptr()) for each in tensors), *numbers)
        kernel.launch(len(spans) * splits * spec.kv_heads, arguments)


def attend_prefills(
    queries: Tensor, blocks: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor
) -> None:
    """As `attention.attend_paged`. `block_tables` begins with block 0, and may be padded with further 0s."""
    from triptych.runtime.kernels.gpu.paged_attention import copy_blocks

    copies = copy_blocks(blocks, block_tables, queries.dtype)
    attention.attend_paged(queries, copies, spec, spans, torch.arange(len(copies), device=copies.device), out)


def decode_source(dtype: torch.dtype, kv_heads: int, group: int) -> str:
    constants = {"DIM": _DIM, "BLOCK_SIZE": _BLOCK_SIZE, "KV_HEADS": kv_heads, "GROUP": group}
    return "\n".join((preamble(dtype, constants), read_source("fp8_decode.cu")))


@cache
def _load(dtype: torch.dtype, kv_heads: int, group: int, device: torch.device) -> "Kernel":
    from triptych.runtime.kernels.hopper.driver import Kernel

    return Kernel(decode_source(dtype, kv_heads, group), "fp8_decode", _THREADS, shared_bytes=0)
