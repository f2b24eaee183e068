"""The vision encoder of Qwen3-VL with experts, which is the dense model's under another name."""

from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeVisionModel

from triptych.models.qwen_vl.encoder import Qwen3VlEncoderLoader


class Qwen3VlMoeEncoderLoader(Qwen3VlEncoderLoader):
    vision_model_class = Qwen3VLMoeVisionModel
