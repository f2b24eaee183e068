"""The small modules that follow pooling. They always run in float32."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from triptych.embeddings.layout import HeadModule, Layout
from triptych.errors import LoadError
from triptych.models.model import Model
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.config import ConfigDict


class Dense(nn.Module):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        widths = (config["in_features"], config["out_features"])
        self.linear = nn.Linear(*widths, bias=config.get("bias", True))
        self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


def build_head(layout: Layout) -> nn.Sequential:
    """It has a layer for each of the layout's modules, and then a reranker's activation."""
    head = nn.Sequential(*map(_build_module, layout.head))
    if layout.activation:
        head.append(_activation(layout.activation))
    return head


def load_head(model: Model, layout: Layout, device: torch.device) -> nn.Sequential:
    head = build_head(layout).requires_grad_(False).eval()
    for module, layer in zip(layout.head, head, strict=False):
        if model.has_random_weights:
            weights.seed(layer.state_dict())
        elif module.weight_file:
            try:
                layer.load_state_dict(load_file(model.checkpoint.file(module.weight_file)))
            except (OSError, SafetensorError, RuntimeError) as error:
                raise LoadError(f"cannot read the safetensors in {module.path}: {error}") from error
    return head.to(device)


def _build_module(module: HeadModule) -> nn.Module:
    config = ConfigDict(module.config, f"{module.path}/config.json")
    if module.name == "Dense":
        return Dense(config)
    return LayerNorm(config) if module.name == "LayerNorm" else Normalize()


def _activation(path: str) -> nn.Module:
    """The path comes from the checkpoint, so it is only looked up among torch's activations, and never imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise LoadError(f"its activation, {path}, is not one of torch.nn's")
    activation_class = getattr(nn, name)
    return activation_class()
