"""Several of a checkpoint's linear layers, merged into one matmul."""

from torch import nn


class MergedLinear(nn.Linear):
    """`parts` gives each layer's name in the checkpoint and its output width, in order."""

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(in_features, sum(parts.values()), bias)
        self.parts = parts
