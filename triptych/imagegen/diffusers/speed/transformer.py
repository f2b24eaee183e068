"""A diffusion transformer with the speed-ups that its settings ask for."""

from contextlib import nullcontext
from typing import Any

from triptych.imagegen.diffusers.speed.fp8 import quantize_blocks
from triptych.imagegen.diffusers.speed.real_rope import inductor_with_real_rope
from triptych.imagegen.diffusers.speed.step_cache import CacheEntry, StepCache
from triptych.runtime import torch_private
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.encoder_tuning import fastest_attention
from triptych.settings import DiffusionSettings


class TunedTransformer:
    def __init__(self, network: Any, settings: DiffusionSettings, device: Device) -> None:
        self._network = network
        self._attention = fastest_attention if device.is_gpu else nullcontext
        if settings.quantization:
            quantize_blocks(network, device)
        if settings.compile:
            torch_private.compile_beside_other_threads()
            # The first shape gets a graph of its own. Any other then gets one graph that takes all lengths.
            network.compile_repeated_blocks(backend=inductor_with_real_rope)
        threshold = settings.step_cache_threshold
        self._step_cache = StepCache(network, threshold) if threshold else None
        # Each batch size would be compiled again, and each image skips its own steps.
        self.takes_batches = not (settings.compile or self._step_cache)

    def run(self, arguments: dict[str, Any], cache_entry: CacheEntry) -> Any:
        with self._attention(), self._step_cache.using(cache_entry) if self._step_cache else nullcontext():
            return self._network(**arguments)[0]

    def stats(self) -> dict[str, int]:
        return {"cached_passes": self._step_cache.hits} if self._step_cache else {}
