"""Lets a stage swap a transformers model's linear layers for faster ones, and change nothing else in it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class SwappableLinear(nn.Module):
    """Takes a linear layer's place in the model. The layer inside gets rows in two dimensions, as kernels want them."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear: nn.Module = linear
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        # Models read a weight for its dtype and device. Any use of this one's values fails, because it has none.
        self.weight = linear.weight.new_empty(0)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.reshape(-1, self.in_features).contiguous()).view(*x.shape[:-1], self.out_features)


def swappable_linears(model: nn.Module, run: Callable[[], Any]) -> nn.ModuleList:
    """Wraps the plain linear layers that `run` calls. One that is never called may have its weight read directly."""
    called: set[nn.Module] = set()
    linears = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.add(layer)) for layer in linears.values()]
    run()
    for hook in hooks:
        hook.remove()
    wrapped = {name: SwappableLinear(layer) for name, layer in linears.items() if layer in called}
    for name, layer in wrapped.items():
        model.set_submodule(name, layer)
    return nn.ModuleList(wrapped.values())
