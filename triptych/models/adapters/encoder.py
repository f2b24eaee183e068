"""Adapters on an encoder's linear layers. The base weights stay as they are, so all adapters share them."""

from collections.abc import Callable, Iterable

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.adapters.source import Adapter
from triptych.models.adapters.weights import layer_mismatch, lora_factors


class EncoderAdapters:
    """Set `active` to an adapter's name, or to None for the base model, before running the encoder."""

    def __init__(self, encoder: nn.Module, adapters: Iterable[Adapter], checkpoint_name: Callable[[str], str]) -> None:
        self.active: str | None = None
        linears = {
            checkpoint_name(path): (path, module)
            for path, module in encoder.named_modules()
            if isinstance(module, nn.Linear)
        }
        adapted: dict[str, LoraLinear] = {}
        for adapter in adapters:
            for layer, down, up in lora_factors(adapter, adapter.encoder_layers):
                if layer not in linears or linears[layer][1].weight.shape != (len(up), down.shape[1]):
                    raise layer_mismatch(adapter, layer)
                path, linear = linears[layer]
                wrapper = adapted.setdefault(path, LoraLinear(linear, lambda: self.active))
                wrapper.factors[adapter.name] = down.to(linear.weight), up.to(linear.weight)
        for path, wrapper in adapted.items():
            encoder.set_submodule(path, wrapper)


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, active: Callable[[], str | None]) -> None:
        super().__init__()
        self.base = base
        self.active = active
        self.factors: dict[str | None, tuple[Tensor, Tensor]] = {}

    def forward(self, x: Tensor) -> Tensor:
        if self.active() not in self.factors:
            return self.base(x)
        down, up = self.factors[self.active()]
        return self.base(x) + F.linear(F.linear(x, down), up)
