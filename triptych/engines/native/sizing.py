"""How much the engine takes on, by device."""

from dataclasses import dataclass

import torch

from triptych.engines.native.block_manager import PAGE, blocks_for
from triptych.errors import LoadError
from triptych.models.network import Network
from triptych.runtime.devices.device import Device, cpu_cache_tokens
from triptych.settings import DecoderSettings

_LEAST_TOKENS = 256


@dataclass(frozen=True)
class Sizing:
    pages: int
    step_tokens: int
    # A step costs about as much as this many more rows in it, which decides how bold a draft may be.
    free_rows: int
    # The rows that may sample in one step, drafts included. CUDA graphs and the sampler's memory cover that many.
    most_rows: int


def size(network: Network, device: Device, settings: DecoderSettings, context: int) -> Sizing:
    rows = max(2 * settings.max_running, 128) if settings.drafters else settings.max_running
    tokens = settings.kv_cache_tokens or min(_affordable(network, device, rows), settings.max_running * context)
    return Sizing(
        blocks_for(tokens),
        max(2048 if device.is_gpu else 512, 2 * settings.max_running),
        64 if device.is_gpu else 10,
        rows,
    )


def _affordable(network: Network, device: Device, rows: int) -> int:
    token_bytes = len(network.layers) * 2 * network.kv_heads * network.head_dim * device.dtype.itemsize
    if not device.is_gpu:
        return cpu_cache_tokens(token_bytes)
    # Activations, and the sampler's sorted copies of the logits.
    working = device.memory // 10 + rows * network.config.vocab_size * 48
    tokens = (device.memory - torch.cuda.memory_allocated() - working) // token_bytes - PAGE
    if tokens < _LEAST_TOKENS:
        raise LoadError(
            f"the weights leave no room for a KV cache in the decoder's {device.memory / 2**30:.1f} GiB of the GPU; "
            "raise its gpus, or lower max_running"
        )
    return int(tokens)
