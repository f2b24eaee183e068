"""The decoder of GLM-4.5V and GLM-4.6V: Llama's, with experts after the first layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.llama.decoder import MLP, Llama, Traits
from triptych.models.moe import SparseMoe
from triptych.models.mrope.decoder import MRopeDecoderLoader


class SigmoidRouter(nn.Module):
    """Scores each expert on its own, and chooses among those in the best groups."""

    keeps_float32 = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.num_groups = config.n_group
        self.top_groups = config.topk_group
        self.renormalize = config.norm_topk_prob
        self.scale = config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.e_score_correction_bias = nn.Parameter(torch.empty(config.n_routed_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = F.linear(x.float(), self.weight).sigmoid()
        # The bias affects the choice of experts, but not their weights.
        biased = scores + self.e_score_correction_bias
        if self.top_groups < self.num_groups:
            groups = biased.unflatten(1, (self.num_groups, -1))
            group_scores = groups.topk(2).values.sum(-1)
            best = group_scores.topk(self.top_groups).indices
            left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best, False)
            biased = groups.masked_fill(left_out[..., None], -torch.inf).flatten(1)
        expert_ids = biased.topk(self.top_k).indices
        weights = scores.gather(1, expert_ids)
        if self.renormalize:
            weights = F.normalize(weights, p=1, eps=1e-20)
        return expert_ids, (weights * self.scale).to(x.dtype)


class Glm4vMoe(Llama):
    def __init__(self, config: Any, traits: Traits) -> None:
        super().__init__(config, traits)
        inner = config.moe_intermediate_size
        for layer in list(self.layers)[config.first_k_dense_replace :]:
            layer.mlp = SparseMoe(SigmoidRouter(config), inner, MLP(config, inner * config.n_shared_experts))


class Glm4vMoeLoader(MRopeDecoderLoader):
    def build(self) -> Glm4vMoe:
        return Glm4vMoe(self.processor.text_config, self.processor.traits)

    def checkpoint_name(self, name: str) -> str:
        return super().checkpoint_name(name.replace(".shared_expert.", ".shared_experts."))

    def is_unused(self, name: str) -> bool:
        """A checkpoint may have one more layer than its config counts, for multi-token prediction."""
        return name.startswith(f"model.layers.{self.processor.text_config.num_hidden_layers}.")
