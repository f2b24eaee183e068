"""Launches attention.cu, for a decoder's prompts and for a vision encoder. What it cannot take runs in Triton."""

import ctypes
import math
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.devices.transfer import upload
from triptych.runtime.kernels.hopper.program import DIMS, DTYPES, KEYS, MAIN, Program, unpaged_rows

if TYPE_CHECKING:
    from triptych.runtime.kernels.hopper.driver import Kernel

# TMA needs addresses and strides to be multiples of this many bytes.
_ALIGNMENT = 16


@cache
def is_available(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.version.cuda or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


def supports(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return is_available(device) and dtype in DTYPES and head_dim in DIMS


def can_read(tensor: Tensor) -> bool:
    """Whether the kernel takes these queries, keys or values, whose last axis is a head."""
    if not supports(tensor.device, tensor.dtype, tensor.shape[-1]):
        return False
    *strides, last = tensor.stride()
    return last == 1 and not any(each % _ALIGNMENT for each in (tensor.data_ptr(), *(2 * each for each in strides)))


def is_plain(spec: AttentionSpec) -> bool:
    return not spec.window and not spec.soft_cap and spec.sinks is None


def supports_paged(blocks: Tensor, spec: AttentionSpec) -> bool:
    return can_read(blocks) and is_plain(spec)


def supports_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> bool:
    return min(lengths) >= KEYS and all(map(can_read, (q, k, v)))


def attend_paged(
    queries: Tensor, blocks: Tensor, spec: AttentionSpec, spans: Tensor, block_tables: Tensor, out: Tensor
) -> None:
    """As `paged_attention.attend`, with 128 rows to a span. Any empty spans must come last."""
    program = Program(queries.dtype, spec.head_dim, spec.kv_heads, spec.heads // spec.kv_heads, blocks.shape[1])
    keys, values = blocks.flatten(0, 1).chunk(2, dim=1)
    _launch(program, queries, keys, values, spans, block_tables.data_ptr(), out, spec.scale)


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """As `torch_ops.attend_varlen`."""
    return attend_spans(q, k, v, _uploaded_spans(lengths, q.shape[2], torch.cuda.current_stream(q.device)))


def attend_spans(q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Tensor:
    """`spans` are `varlen_spans`, which empty ones may follow. A row that is in no span gets no value."""
    tokens, heads, dim = q.shape
    out = q.new_empty(tokens, heads * dim)
    _launch(Program(q.dtype, dim, heads), q, k, v, spans, 0, out, dim**-0.5)
    return out


def varlen_spans(lengths: tuple[int, ...], head_dim: int) -> list[tuple[int, int, int, int]]:
    rows = unpaged_rows(head_dim)
    return [
        (start + offset, min(rows, length - offset), length, start)
        for length, start in zip(lengths, accumulate(lengths, initial=0), strict=False)
        for offset in range(0, length, rows)
    ]


@lru_cache(4)
def _uploaded_spans(lengths: tuple[int, ...], head_dim: int, stream: torch.cuda.Stream) -> Tensor:
    """It is cached, because every layer asks for the same. Only `stream` is sure to have finished the upload."""
    return upload(varlen_spans(lengths, head_dim), stream.device)


def _launch(
    program: Program, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, block_tables: int, out: Tensor, scale: float
) -> None:
    from triptych.runtime.kernels.hopper.driver import tensor_map

    def maps(tensor: Tensor, tokens: int, heads: int) -> ctypes.Array[ctypes.c_char]:
        widths = MAIN, program.rest or MAIN
        return ctypes.create_string_buffer(b"".join(tensor_map(tensor, (tokens, heads, width)) for width in widths))

    kernel, multiprocessors = _load(program, q.device)
    arguments = (
        maps(q, program.rows // program.group, program.group),
        maps(k, program.box_keys, 1),
        maps(v, program.box_keys, 1),
        ctypes.c_void_p(spans.data_ptr()),
        ctypes.c_void_p(block_tables),
        ctypes.c_void_p(out.data_ptr()),
        ctypes.c_int(len(spans)),
        ctypes.c_float(scale * math.log2(math.e)),
    )
    kernel.launch(min(len(spans) * program.kv_heads, multiprocessors), arguments)


@cache
def _load(program: Program, device: torch.device) -> tuple["Kernel", int]:
    from triptych.runtime.kernels.hopper.driver import Kernel

    kernel = Kernel(program.source(), "hopper_attention", program.threads, program.shared_bytes)
    return kernel, torch.cuda.get_device_properties(device).multi_processor_count
