"""The size of the KV cache and of a step, for each kind of device."""

from dataclasses import dataclass

import torch

from triptych.engines.native.block_manager import BLOCK_SIZE, blocks_for
from triptych.errors import LoadError
from triptych.models.network import Network
from triptych.runtime.devices.device import Device, cpu_cache_tokens
from triptych.settings import DecoderSettings

_MIN_CACHE_TOKENS = 256


@dataclass(frozen=True)
class Sizing:
    num_blocks: int
    step_tokens: int  # vLLM calls this max_num_batched_tokens.
    # A step's fixed cost equals that of about this many rows. It decides how likely a draft must be to pay.
    overhead_rows: int
    # This many rows may sample in one step, drafts included. CUDA graphs and the sampler are sized for it.
    max_rows: int


def choose_sizing(network: Network, device: Device, settings: DecoderSettings, context: int) -> Sizing:
    rows = max(2 * settings.max_running, 128) if settings.drafters else settings.max_running
    tokens = settings.kv_cache_tokens or min(
        _default_cache_tokens(network, device, rows), settings.max_running * context
    )
    return Sizing(
        num_blocks=blocks_for(tokens),
        step_tokens=max(2048 if device.is_gpu else 512, 2 * settings.max_running),
        overhead_rows=64 if device.is_gpu else 10,
        max_rows=rows,
    )


def _default_cache_tokens(network: Network, device: Device, rows: int) -> int:
    token_bytes = sum(spec.values_per_token for spec in network.attention_specs) * device.dtype.itemsize
    if not device.is_gpu:
        return cpu_cache_tokens(token_bytes)
    # This is reserved for activations, and for the sampler's sorted copies of the logits.
    reserved = device.memory // 10 + rows * network.config.vocab_size * 48
    tokens = (device.memory - torch.cuda.memory_allocated() - reserved) // token_bytes - BLOCK_SIZE
    if tokens < _MIN_CACHE_TOKENS:
        raise LoadError(
            f"the weights leave no room for a KV cache in the decoder's {device.memory / 2**30:.1f} GiB of the GPU; "
            "raise its gpus, or lower max_running"
        )
    return int(tokens)
