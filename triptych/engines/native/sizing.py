"""How much the engine takes on, by device."""

from dataclasses import dataclass

import torch

from triptych.devices.device import Device
from triptych.engines.native.pages import PAGE, pages_for
from triptych.errors import LoadError
from triptych.models.llama import Llama
from triptych.settings import MIB, DecoderSettings

_CPU_CACHE_BYTES = 512 * MIB
_CPU_CACHE_TOKENS = 8192
_LEAST_TOKENS = 256


@dataclass(frozen=True)
class Sizing:
    pages: int
    step_tokens: int
    # Serve passes a few thousand chunks a second at most, and on a CPU each one takes the cores from the model.
    chunks_a_second: float


def size(network: Llama, device: Device, settings: DecoderSettings, context: int) -> Sizing:
    tokens = settings.kv_cache_tokens or min(_affordable(network, device, settings), settings.max_running * context)
    step_tokens, chunks = (2048, 1000) if device.is_gpu else (512, 10)
    return Sizing(pages_for(tokens), max(step_tokens, 2 * settings.max_running), chunks)


def _affordable(network: Llama, device: Device, settings: DecoderSettings) -> int:
    token_bytes = len(network.layers) * 2 * network.kv_heads * network.head_dim * device.dtype.itemsize
    if not device.is_gpu:
        return max(_CPU_CACHE_BYTES // token_bytes, _CPU_CACHE_TOKENS)
    # Activations, and the sampler's sorted copies of the logits.
    working = device.memory // 10 + settings.max_running * network.config.vocab_size * 48
    tokens = (device.memory - torch.cuda.memory_allocated() - working) // token_bytes - PAGE
    if tokens < _LEAST_TOKENS:
        raise LoadError(
            f"the weights leave no room for a KV cache in the decoder's {device.memory / 2**30:.1f} GiB of the GPU; "
            "raise its gpus, or lower max_running"
        )
    return int(tokens)
