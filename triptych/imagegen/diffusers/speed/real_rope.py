"""A compiler backend that rewrites complex RoPE in real numbers.

Inductor cannot fuse complex arithmetic. So in Qwen-Image and Z-Image, queries and keys would cross the GPU's memory
three times, in float32, where one fused kernel is enough.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from triptych.runtime import torch_private


def inductor_with_real_rope(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return torch_private.inductor(rewrite_complex_products(module), inputs)


def rewrite_complex_products(module: fx.GraphModule) -> fx.GraphModule:
    """Replaces each `view_as_real(view_as_complex(x) * rotations)`."""
    graph = module.graph
    for result in graph.find_nodes(op="call_function", target=torch.view_as_real):
        product: Any = result.args[0]
        if product.target is not operator.mul or getattr(product.args[0], "target", None) is not torch.view_as_complex:
            continue
        as_complex, rotations = product.args
        device = result.meta["example_value"].device
        with graph.inserting_before(result):
            tracer = fx.proxy.GraphAppendingTracer(graph)
            rotated = _rotate(fx.Proxy(as_complex.args[0], tracer), fx.Proxy(rotations, tracer), device)
        result.replace_all_uses_with(rotated.node)
        for node in (result, product, as_complex):
            if not node.users:
                graph.erase_node(node)
    module.recompile()
    return module


def _rotate(pairs: Any, rotations: Any, device: torch.device) -> Any:
    """`pairs` is [..., 2], and `rotations` is complex. With `stack`, the kernel's stores would not be contiguous."""
    parts = torch.view_as_real(rotations)
    cos = parts.narrow(-1, 0, 1)
    sin = parts.narrow(-1, 1, 1)
    signs = pairs.tracer.create_proxy("call_function", torch.arange, (-1, 2, 2), {"device": device})
    return pairs * cos + pairs.flip(-1) * signs * sin
