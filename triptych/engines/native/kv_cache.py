"""The tensors of the paged KV cache. A block has the same number in every layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.engines.native.block_manager import BLOCK_SIZE
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.devices.device import Device


class LayerCache(NamedTuple):
    # This is [blocks, BLOCK_SIZE, 2 * kv_heads, dim], with the key heads before the value heads.
    blocks: Tensor
    spec: AttentionSpec

    def store(self, slots: Tensor, kv: Tensor) -> None:
        if self.spec.kv_source is None:
            self.blocks.flatten(0, 1).index_copy_(0, slots, kv)

    def read(self, block_table: Tensor, num_tokens: int) -> Tensor:
        """A copy of a sequence's first keys and values."""
        return self.blocks.index_select(0, block_table).flatten(0, 1)[:num_tokens]


def allocate_kv_cache(specs: Sequence[AttentionSpec], num_blocks: int, device: Device) -> list[LayerCache]:
    """Block 0 is a further one, for padding. All start as zeros, because masked entries must be finite too."""
    layers: list[LayerCache] = []
    for spec in specs:
        if spec.kv_source is None:
            shape = (num_blocks + 1, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim)
            blocks = torch.zeros(shape, dtype=device.dtype, device=device.torch)
        else:
            blocks = layers[spec.kv_source].blocks
        layers.append(LayerCache(blocks, spec))
    return layers
