"""Qwen3.5's processor. Its prompts and positions are Qwen3-VL's."""

from typing import Any

from triptych.models.qwen_vl.processor import Qwen3VlProcessor
from triptych.models.registry import HYBRID_MROPE_DECODER


class Qwen35Processor(Qwen3VlProcessor):
    mrope_section = (11, 11, 10)

    @property
    def embedding_width(self) -> int:
        return int(self.text_config.hidden_size)

    @property
    def vllm_config(self) -> dict[str, Any]:
        text = self.text_config
        is_moe = text.model_type == "qwen3_5_moe_text"
        return {
            **text.to_diff_dict(),
            **self.vllm_quantization,
            "rope_parameters": text.rope_parameters | {"mrope_interleaved": True},
            "architectures": [HYBRID_MROPE_DECODER],
            "decoder_class": "Qwen3_5MoeForCausalLM" if is_moe else "Qwen3_5ForCausalLM",
            "row_width": self.embedding_width,
            "tie_word_embeddings": self.config.tie_word_embeddings,
            "dtype": str(self.config.dtype or text.dtype or "bfloat16").removeprefix("torch."),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
