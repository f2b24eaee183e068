"""ERNIE-4.5-VL's decoder: Llama's, with one group of experts for text and another for images and video."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.models.llama.decoder import MLP, Llama, Traits
from triptych.models.moe import Experts
from triptych.models.mrope.decoder import MRopeDecoderLoader
from triptych.models.network import Attend
from triptych.runtime import kernels
from triptych.runtime.rotary import Angles


class ModalityMoE(nn.Module):
    """Group 0 has the experts for text tokens, and group 1 those for visual tokens."""

    # The routers' parameters, which this module holds directly, stay in float32.
    keeps_float32 = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        num_experts = config.moe_num_experts
        width = config.hidden_size
        intermediate_sizes = config.moe_intermediate_size
        self.top_k = config.moe_k
        self.min_weight_sum = config.moe_norm_min
        self.routers = nn.Parameter(torch.empty(2, num_experts, width))
        self.score_bias = nn.Parameter(torch.empty(2, num_experts))
        self.groups = nn.ModuleList(Experts(num_experts, width, size) for size in intermediate_sizes)
        self.shared_experts = MLP(config, intermediate_sizes[0] * config.moe_num_shared_experts)

    def forward(self, x: Tensor, visual: Tensor) -> Tensor:
        probs = F.linear(x.float(), self.routers.flatten(0, 1)).unflatten(1, (2, -1)).softmax(-1)
        # The bias affects the choice of experts, but not their weights.
        expert_ids = (probs + self.score_bias).topk(self.top_k).indices
        weights = probs.gather(2, expert_ids)
        weights = (weights / weights.sum(-1, keepdim=True).clamp(min=self.min_weight_sum)).to(x.dtype)
        out = self.shared_experts(x)
        for index, mask in enumerate((~visual, visual)):
            out = out + self.groups[index](x, expert_ids[:, index], weights[:, index], mask)
        return out

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """Views of the routers and the groups, as the checkpoint names and shapes them."""
        yield "gate.weight", self.routers.data[0].T
        yield "gate.weight_1", self.routers.data[1].T
        yield "moe_statics.e_score_correction_bias", self.score_bias.data
        groups: Any = self.groups
        experts = [pair for group in groups for pair in zip(group.gate_up.data, group.down.data, strict=True)]
        for number, (gate_up, down) in enumerate(experts):
            for name, tensor in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                yield f"experts.{number}.{name}_proj.weight", tensor


class Ernie(Llama):
    def __init__(self, config: Any, traits: Traits, visual_ids: Sequence[int]) -> None:
        if config.use_bias or not config.moe_num_shared_experts:
            raise LoadError("ERNIE needs use_bias off, and shared experts")
        super().__init__(config, traits)
        self.visual_ids = nn.Buffer(torch.tensor(visual_ids), persistent=False)
        for layer, kind in zip(self.layers, config.mlp_layer_types, strict=True):
            if kind == "sparse":
                layer.mlp = ModalityMoE(config)

    def embed(self, token_ids: Tensor) -> Tensor:
        """An extra last column says which tokens go to the visual experts."""
        visual = (token_ids[:, None] == self.visual_ids).any(1, keepdim=True)
        return torch.cat((self.embed_tokens(token_ids), visual), dim=1)

    def forward(self, x: Tensor, angles: Angles, attend: Attend) -> Tensor:
        visual = x[:, -1:].bool()
        x = x[:, :-1].contiguous()
        residual = torch.zeros_like(x)
        for layer in self.layers:
            mlp_inputs = (visual,) if isinstance(layer.mlp, ModalityMoE) else ()
            x = layer(x, residual, angles, attend, *mlp_inputs)
        return kernels.on(x).add_rms_norm_(residual, x, self.norm.weight, self.config.rms_norm_eps)


class ErnieDecoderLoader(MRopeDecoderLoader):
    def build(self) -> Ernie:
        keys = [f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("_start", "", "_end")]
        visual_ids = [getattr(self.processor.config, key) for key in keys]
        return Ernie(self.processor.text_config, self.processor.traits, visual_ids)
