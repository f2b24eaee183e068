"""The tensors of the paged KV cache. A block has the same number in every layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.engines.native.block_manager import BLOCK_SIZE
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.zeros import lazy_zeros
from triptych.runtime.fp8 import FP8, saturate


class LayerCache(NamedTuple):
    # This is [blocks, BLOCK_SIZE, 2 * kv_heads, dim], with the key heads before the value heads.
    blocks: Tensor
    spec: AttentionSpec
    # Where no kernel reads FP8, the blocks have the network's dtype, and only their values are rounded to FP8.
    emulates_fp8: bool = False

    def store(self, slots: Tensor, kv: Tensor) -> None:
        if self.spec.kv_source is not None:
            return
        if self.blocks.dtype == FP8:
            # Torch indexes no FP8 tensor.
            self.blocks.view(torch.uint8).flatten(0, 1).index_copy_(0, slots, saturate(kv).view(torch.uint8))
        else:
            self.blocks.flatten(0, 1).index_copy_(0, slots, saturate(kv).to(kv.dtype) if self.emulates_fp8 else kv)

    def read(self, block_table: Tensor, num_tokens: int) -> Tensor:
        """A copy of a sequence's first keys and values."""
        blocks = self.blocks.view(torch.uint8).index_select(0, block_table).view(self.blocks.dtype)
        return blocks.flatten(0, 1)[:num_tokens]


AllocateLayer = Callable[[tuple[int, ...], torch.dtype], Tensor]


def allocate_kv_cache(
    specs: Sequence[AttentionSpec], num_blocks: int, device: Device, in_fp8: bool, allocate: AllocateLayer | None = None
) -> list[LayerCache]:
    """Block 0 is a further one, for padding. All start as zeros, because masked entries must be finite too."""
    layers: list[LayerCache] = []
    dtype = FP8 if in_fp8 and device.is_gpu else device.dtype
    for spec in specs:
        if spec.kv_source is None:
            shape = (num_blocks + 1, BLOCK_SIZE, 2 * spec.kv_heads, spec.head_dim)
            blocks = allocate(shape, dtype) if allocate else lazy_zeros(shape, dtype, device.torch)
        else:
            blocks = layers[spec.kv_source].blocks
        layers.append(LayerCache(blocks, spec, in_fp8 and not device.is_gpu))
    return layers
