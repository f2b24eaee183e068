"""Tensor parallelism for the backbone. Each rank has some of the heads, and a slice of the width of every expert.

So every rank does the same work whatever the router chooses, and each block's output is all-reduced.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triptych.errors import LoadError
from triptych.imagegen.hunyuan.backbone import Backbone, BackboneConfig
from triptych.runtime.devices.ranks import Ranks

# Grouped matmuls need rows of a multiple of 16 bytes.
_ALIGNMENT = 8


def shard_config(config: BackboneConfig, size: int) -> BackboneConfig:
    if config.num_key_value_heads % size or any(width % (size * _ALIGNMENT) for width in config.expert_width):
        raise LoadError(
            f"tensor_parallel is {size}, but must divide the {config.num_key_value_heads} KV heads, "
            f"and the experts' width into multiples of {_ALIGNMENT}"
        )
    return replace(
        config,
        num_attention_heads=config.num_attention_heads // size,
        num_key_value_heads=config.num_key_value_heads // size,
        expert_width=tuple(width // size for width in config.expert_width),
        shared_width=tuple(width // size for width in config.shared_width),
    )


def add_all_reduce_hooks(backbone: Backbone, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    layers: Any = backbone.layers
    for layer in layers:
        for block in (layer.self_attn, layer.mlp):
            block.register_forward_hook(lambda _block, _inputs, output: ranks.all_reduce(output))


@dataclass(frozen=True)
class Shard:
    """One rank's part of a checkpoint's tensor, behind the interface of a safetensors slice.

    `config` is that of the whole model.
    """

    name: str
    stored: Any
    config: BackboneConfig
    ranks: Ranks

    def get_shape(self) -> list[int]:
        try:
            return list(self._shard(torch.empty(self.stored.get_shape(), device="meta")).shape)
        except RuntimeError:  # The tensor has a wrong shape, which the loader then reports.
            return list(self.stored.get_shape())

    def __getitem__(self, index: Any) -> Tensor:
        return self._shard(self.stored[index])

    def _shard(self, tensor: Tensor) -> Tensor:
        if self.name.endswith("qkv_proj.weight"):
            # The checkpoint groups these by KV head: its queries, then its key, then its value.
            groups = self._local_chunk(
                tensor.unflatten(0, (self.config.num_key_value_heads, -1, self.config.head_dim)), 0
            )
            return torch.cat((groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1])).flatten(0, 1)
        if self.name.endswith("gate_and_up_proj.weight"):
            # Despite its name, the gate is stored last.
            return self._local_chunk(tensor.unflatten(0, (2, -1)), 1).flip(0).flatten(0, 1)
        return self._local_chunk(tensor, 1) if self.name.endswith(("o_proj.weight", "down_proj.weight")) else tensor

    def _local_chunk(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.chunk(self.ranks.size, axis)[self.ranks.rank]


def gather_heads(cache: Tensor, ranks: Ranks) -> Tensor:
    """From each rank's [layers, tokens, 2 * kv_heads, dim] to the whole model's."""
    if ranks.size == 1:
        return cache
    whole = cache.new_zeros(*cache.shape[:2], 2, ranks.size, cache.shape[2] // 2, cache.shape[3])
    whole[:, :, :, ranks.rank] = cache.unflatten(2, (2, -1))
    return ranks.all_reduce(whole).flatten(2, 4)


def local_heads(cache: Tensor, ranks: Ranks) -> Tensor:
    """The reverse of `gather_heads`."""
    return cache.unflatten(2, (2, ranks.size, -1))[:, :, :, ranks.rank].flatten(2, 3)
