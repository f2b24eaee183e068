"""Every call into torch's private API. tests/core/test_torch_private.py fails if an upgrade moves one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GELU of a linear layer on 2D `x`. On CUDA, cuBLAS fuses GELU's tanh approximation into the matmul."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def scaled_mm(
    a: Tensor, b: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A matmul of FP8 operands, of which `b` is column-major. The scales are float32 [rows, 1] and [1, columns]."""
    return torch._scaled_mm(a, b, row_scales, column_scales, bias=bias, out_dtype=dtype, use_fast_accum=True)


def onednn_pack(weight: Tensor, rows: int) -> Tensor:
    """Reorders a weight into the blocked layout that oneDNN prefers for inputs of `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def onednn_linear(x: Tensor, packed: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, *activation)


def abort_process_group() -> None:
    """Unlike `destroy_process_group`, this does not wait for the other NCCL ranks."""
    dist.distributed_c10d._abort_process_group()


def compile_beside_other_threads() -> None:
    """In torch 2.11, a compiled call raises while any other thread is compiling. With this, it runs uncompiled."""
    import torch._dynamo

    torch._dynamo.config.error_on_nested_fx_trace = False


def inductor(module: "torch.fx.GraphModule", inputs: list[Any]) -> Callable[..., Any]:
    """`torch.compile`'s default backend, for a backend that only changes the graph first."""
    import torch._dynamo

    return torch._dynamo.lookup_backend("inductor")(module, inputs)
