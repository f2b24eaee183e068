"""A Llama's decoding step as one program of compiled kernels. Calling them from Python would add half to its time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.engines.native.batch import Batch
from triptych.models.llama.decoder import Llama
from triptych.models.network import Network
from triptych.runtime.kernels.cpu.openmp import Call, Program
from triptych.runtime.kernels.cpu.ops import norm_call, rotate_call, silu_call
from triptych.runtime.kernels.cpu.paged_attention import attend_call, store_call
from triptych.runtime.rotary import Angles, Rotary


def program_rows(network: Network) -> int:
    """The most rows that a program could run for this network, once its linear layers have been swapped."""
    if type(network) is not Llama or network.traits.output_norms:
        return 0
    first: Any = network.layers[0]
    return int(getattr(first.self_attn.qkv, "kernel_rows", 0))


class DecodeProgram:
    def __init__(self, network: Any, rotary: Rotary, layers: Sequence[Tensor], most_rows: int, max_pages: int) -> None:
        def rows(*shape: int, dtype: torch.dtype = layers[0].dtype) -> Tensor:
            return torch.zeros(most_rows, *shape, dtype=dtype)

        self.most_rows, self._network, config = most_rows, network, network.config
        self._x, self._residual, self._normed = (rows(config.hidden_size) for _ in range(3))
        self._qkv = rows(network.heads + 2 * network.kv_heads, network.head_dim)
        self._attended = rows(network.heads * network.head_dim)
        self._gate_up, self._inner = rows(2 * config.intermediate_size), rows(config.intermediate_size)
        self._angles = Angles(rotary, rows(3, dtype=torch.int64))
        self._slots, self._spans, self._pages = (rows(*shape, dtype=torch.int64) for shape in ((), (4,), (max_pages,)))
        self._program = Program(list(self._calls(layers)))

    def run(self, batch: Batch) -> Tensor:
        """Every token must be text. The result lasts until the next call."""
        count, positions = len(batch.token_ids), torch.from_numpy(batch.positions)
        self._x[:count] = self._network.embed(torch.from_numpy(batch.token_ids))
        self._angles.table[:count] = Angles(self._angles.rotary, positions).table
        self._residual[:count], self._spans[:count] = 0, 0
        for field, values in ((self._slots, batch.slots), (self._spans, batch.spans), (self._pages, batch.pages)):
            field.view(-1).numpy()[: values.size] = values.ravel()
        self._program.run(count)
        return self._normed[:count]

    def _calls(self, caches: Sequence[Tensor]) -> Iterator[Call]:
        """What `Llama.forward` does."""
        network, x, residual, normed, qkv = self._network, self._x, self._residual, self._normed, self._qkv
        heads, eps = network.heads, network.config.rms_norm_eps
        for layer, cache in zip(network.layers, caches, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            norms = (attention.q_norm.weight, attention.k_norm.weight) if attention.normed else None
            yield norm_call(residual, x, layer.input_layernorm.weight, eps, normed)
            yield attention.qkv.call(normed, qkv)
            yield rotate_call(qkv[:, : heads + network.kv_heads], self._angles, heads, norms, eps)
            yield store_call(qkv[:, heads:], cache, self._slots)
            yield attend_call(qkv[:, :heads], cache, self._spans, self._pages, self._attended)
            yield attention.o_proj.call(self._attended, x)
            yield norm_call(residual, x, layer.post_attention_layernorm.weight, eps, normed)
            yield mlp.gate_up.call(normed, self._gate_up)
            yield silu_call(self._gate_up, self._inner)
            yield mlp.down_proj.call(self._inner, x)
        yield norm_call(residual, x, network.norm.weight, eps, normed)
