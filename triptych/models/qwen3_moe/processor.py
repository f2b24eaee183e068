"""The processor of Qwen3-VL with experts."""

from typing import Any

from triptych.models.qwen_vl.processor import Qwen3VlProcessor

_MOE_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers")


class Qwen3VlMoeProcessor(Qwen3VlProcessor):
    vllm_model_type = "qwen3_moe"
    vllm_decoder_class = "Qwen3MoeForCausalLM"

    @property
    def vllm_config(self) -> dict[str, Any]:
        text = self.text_config
        moe = {key: getattr(text, key) for key in _MOE_KEYS}
        return super().vllm_config | moe | {"norm_topk_prob": getattr(text, "norm_topk_prob", True)}
