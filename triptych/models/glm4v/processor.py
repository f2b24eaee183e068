"""The processors of GLM-4V, with a dense decoder and with experts."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from transformers import Glm4vConfig, Glm4vMoeConfig, PreTrainedConfig
from transformers.models.glm4v.image_processing_glm4v import smart_resize

from triptych.models.llama.decoder import Traits
from triptych.models.model import Model
from triptych.models.mrope.hf_processor import HfMRopeProcessor
from triptych.models.processor import reading_config
from triptych.text.mrope import MRopeRule
from triptych.types import ClipInfo

_MEDIA_TOKEN_KEYS = [f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("", "_start", "_end")]
_TOP_LEVEL_KEYS = {"architectures", "model_type", "vision_config", "dtype", "torch_dtype", "tie_word_embeddings"}
_TOP_LEVEL_KEYS.update(_MEDIA_TOKEN_KEYS)
_MOE_KEYS = (
    "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size", "first_k_dense_replace",
    "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor",
)  # fmt: skip


class Glm4vProcessor(HfMRopeProcessor):
    config_class: Any = Glm4vConfig
    bounds_whole_video = True
    wraps_answers = True
    traits = Traits(qkv_bias=True, output_norms=True, fused_gate_up=True, adjacent_pairs=True, layout="bands")
    mrope_section = (8, 12, 12)
    vllm_model_type = "glm4"
    vllm_decoder_class = "Glm4ForCausalLM"
    rule = MRopeRule(block_per_step=True)

    def read_config(self) -> PreTrainedConfig:
        """An older config has the decoder's keys at its top level, where transformers ignores them."""
        raw = deepcopy(self.model.checkpoint.config)
        if raw.get("text_config"):
            return super().read_config()
        top = {key: value for key, value in raw.items() if key in _TOP_LEVEL_KEYS}
        text = {key: value for key, value in raw.items() if key not in _TOP_LEVEL_KEYS}
        with reading_config():
            return self.config_class(text_config=text, **top)

    def resized_image(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """GLM's bounds count an image once for each frame of a time step."""
        frames = self.image_processor.temporal_patch_size
        return smart_resize(frames, height, width, frames, self.token_side, min_pixels, max_pixels)

    def clip_placeholder(self, clip: ClipInfo) -> str:
        """Each step is written as an image and its time. Versions of GLM spell those differently."""
        write_step = self.hf_processor.replace_frame_token_id
        return "".join(write_step(step.seconds, step.rows * step.columns) for step in clip.steps)


class Glm4vMoeProcessor(Glm4vProcessor):
    config_class = Glm4vMoeConfig
    traits = Traits(layout="bands")
    vllm_model_type = "glm4_moe"
    vllm_decoder_class = "Glm4MoeForCausalLM"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.traits = replace(self.traits, qkv_bias=self.text_config.attention_bias)

    @property
    def vllm_config(self) -> dict[str, Any]:
        moe = {key: getattr(self.text_config, key) for key in _MOE_KEYS}
        # vLLM skips the tensors of a multi-token prediction layer only if the config counts it.
        return super().vllm_config | moe | {"use_qk_norm": False, "num_nextn_predict_layers": 1}
