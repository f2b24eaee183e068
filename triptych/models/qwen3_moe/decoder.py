"""Qwen3's decoder, with experts in place of its MLPs."""

from typing import Any

from triptych.models.llama.decoder import Llama, LlamaLoader, Traits
from triptych.models.moe import SoftmaxRouter, SparseMoe
from triptych.models.mrope.decoder import MRopeDecoderLoader


class Qwen3Moe(Llama):
    def __init__(self, config: Any, traits: Traits) -> None:
        super().__init__(config, traits)
        renormalize = getattr(config, "norm_topk_prob", True)
        for index, layer in enumerate(self.layers):
            if index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0:
                router = SoftmaxRouter(config.num_experts, config.hidden_size, config.num_experts_per_tok, renormalize)
                layer.mlp = SparseMoe(router, config.moe_intermediate_size)


class Qwen3MoeLoader(LlamaLoader):
    def build(self) -> Qwen3Moe:
        return Qwen3Moe(self.processor.text_config, Traits(qk_norm=True))


class Qwen3VlMoeLoader(MRopeDecoderLoader):
    def build(self) -> Qwen3Moe:
        return Qwen3Moe(self.processor.text_config, self.processor.traits)
